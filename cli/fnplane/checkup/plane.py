"""Checks a control plane: first the connection, then its services, the credential, clusters and functions.

Checking stops at a failure that would make all later checks fail.
"""

import ssl
import stat
from collections.abc import Generator, Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from email.utils import parsedate_to_datetime
from importlib.metadata import version
from typing import Any

import httpx

from fnplane.checkup import Finding
from fnplane.client import Client, Cluster, Error, Forbidden, Unauthenticated, contexts
from fnplane.client.blocking import client_of
from fnplane.client.contexts import Context
from fnplane.client.finding import find
from fnplane.client.link import http_options
from fnplane_core.trust import certificate_advice

_CLOCKS_APART = timedelta(seconds=30)
_CERTIFICATE_NOTICE = timedelta(days=14)
_AGENTS = "On a host, see the output of `fnplane agent`. On Kubernetes: `kubectl get nvcfbackend -n nvca-operator`."


def check_plane(options: Mapping[str, Any]) -> Iterator[Finding]:
    """Yield the findings for the control plane that the client options select."""
    with suppress(OSError):
        if stat.S_IMODE(contexts.path().stat().st_mode) & 0o077:
            yield Finding("warn", "contexts", "Others can read the saved credentials.", f"chmod 600 {contexts.path()}")
    try:
        name, context = find(**options)
        if not (yield from _connection(name, context)):
            return
        with client_of(name, context) as client:
            if troubles := client.health():
                for service, trouble in troubles.items():
                    yield Finding("fail", "services", f"{service} is not ready: {trouble}", "Its log says more.")
                return
            yield Finding("ok", "services", "Every service is ready.")
            caller = client.caller()
            yield Finding("ok", "credential", f"You are {caller.subject}, of the account {caller.account}.")
            for subject, check in (("clusters", _clusters), ("functions", _functions)):
                try:
                    yield from check(client)
                except Forbidden as error:
                    yield Finding("warn", subject, f"The {subject} cannot be checked. {error}")
    except (Unauthenticated, Forbidden) as error:
        yield Finding("fail", "credential", str(error), "Run `fnplane login`, and unset FNPLANE_TOKEN if it is stale.")
    except Error as error:
        yield Finding("fail", "plane", str(error))


def _connection(name: str | None, context: Context) -> Generator[Finding, None, bool]:
    """Yield findings on the connection, version, certificate and clock. Return whether fnplane responded."""
    server, options = context.server, http_options(context.server, context.ca_file)
    try:
        with httpx.Client(timeout=10, **options) as http, http.stream("GET", f"{server}/info") as response:
            tls = response.extensions["network_stream"].get_extra_info("ssl_object")
            certificate = tls.getpeercert() if tls else None
            response.read()
    except httpx.HTTPError as error:
        yield Finding("fail", "connection", f"{server} cannot be reached: {error}.", _mend_for(str(error), name))
        return False
    theirs = ""
    with suppress(ValueError, LookupError, TypeError):
        theirs = response.json()["version"] if response.json()["service"].startswith("fnplane") else ""
    if not theirs and response.status_code != 503:
        yield Finding("fail", "connection", f"What answers at {server} is not fnplane.", "Check the host and the port.")
        return False
    yield Finding("ok", "connection", f"{server} answers" + (f", for the context {name}." if name else "."))
    if theirs and theirs != (ours := version("fnplane")):
        yield Finding(
            "warn", "version", f"The control plane is {theirs}, and this command {ours}.", "Upgrade the older."
        )
    if certificate:
        ends = datetime.fromtimestamp(ssl.cert_time_to_seconds(certificate["notAfter"]), UTC)
        is_soon, text = ends - datetime.now(UTC) < _CERTIFICATE_NOTICE, f"Its certificate lasts until {ends:%Y-%m-%d}."
        yield Finding("warn", "certificate", text, "Renew it.") if is_soon else Finding("ok", "certificate", text)
    with suppress(KeyError, ValueError):
        if (apart := abs(parsedate_to_datetime(response.headers["date"]) - datetime.now(UTC))) > _CLOCKS_APART:
            text = f"Its clock and this machine's are {apart.total_seconds():.0f} s apart."
            yield Finding("warn", "clock", text, "Tokens can then be refused. Turn on NTP on both.")
    return True


def _mend_for(error: str, name: str | None) -> str:
    """Return advice for a connection error. `name` is the name of the context in use."""
    if advice := certificate_advice(error):
        return advice
    if "SSL" in error or "disconnected" in error:
        return "Check whether it speaks http:// or https:// on that port."
    if name == contexts.LOCAL:
        return "Start a control plane with `fnplane up`, or name another machine's with `fnplane login`."
    return "Check the address, that the control plane is running, and any firewall between."


def _clusters(client: Client) -> Iterator[Finding]:
    if not (clusters := client.clusters()):
        yield Finding("fail", "clusters", "No cluster is open to the account.", "Run `fnplane cluster register`.")
    yield from map(_cluster, clusters)


def _cluster(cluster: Cluster) -> Finding:
    named = f"The cluster {cluster.name}"
    if cluster.last_heard_at is None:
        mend = "Start it as `fnplane cluster register` said, or run `fnplane cluster delete`."
        return Finding("warn", "clusters", f"{named} has had no word from its agent yet.", mend)
    if cluster.status == "UNHEALTHY":
        why = cluster.trouble or f"Its agent has been silent since {cluster.last_heard_at:%Y-%m-%d %H:%M %Z}."
        return Finding("fail", "clusters", f"{named} is unhealthy. {why}", _AGENTS)
    if cluster.status != "READY":
        return Finding("warn", "clusters", f"{named} is {cluster.status}.", "End its maintenance, when that is done.")
    if not cluster.runtimes:
        mend = "Install Docker or Podman there, or give its agent --allow-process."
        return Finding("warn", "clusters", f"{named} has no runtime.", mend)
    free = ", ".join(f"{use['available']} of {use['capacity']} {gpu}" for gpu, use in sorted(cluster.gpu_usage.items()))
    return Finding("ok", "clusters", f"{named} is ready, with {free or 'nothing'} free.")


def _functions(client: Client) -> Iterator[Finding]:
    deployments = client.deployments()
    ailing = [it for it in deployments if it.troubles or it.status in ("ERROR", "DEGRADED")]
    for it in ailing:
        text = "\n".join([f"{it.name} is {it.status}.", *(trouble.error for trouble in it.troubles)])
        mend = f"See `fnplane logs {it.name} --version {it.version_id[:8]}`, and `fnplane cluster gpus` for room."
        yield Finding("fail" if it.status in ("ERROR", "DEGRADED") else "warn", "functions", text, mend)
    if not ailing:
        yield Finding("ok", "functions", f"No deployment lacks instances; there are {len(deployments)}.")
