"""Checks a control plane: first the connection, then its services, the credential, clusters and functions.

Checking stops at a failure that would make all later checks fail.
"""

import ssl
import stat
import sys
from collections.abc import Generator, Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from email.utils import parsedate_to_datetime
from importlib.metadata import version
from typing import Any

import httpx2 as httpx

from fnplane.admin.doctor import Finding
from fnplane.client import Client, Cluster, Error, Forbidden, Unauthenticated, contexts
from fnplane.client.blocking import client_for_context
from fnplane.client.config import resolve_context
from fnplane.client.contexts import Context
from fnplane.client.http import http_options
from fnplane_contracts.hosts import certificate_advice

_MAX_CLOCK_SKEW = timedelta(seconds=30)
_EXPIRY_WARNING_PERIOD = timedelta(days=14)
_FAILING_STATES = ("START_FAILED", "UNHEALTHY", "CLUSTER_SILENT", "NO_CLUSTER", "NO_ROUTE")
_AGENT_HINT = "On a host, see the output of `fnplane agent`. On Kubernetes: `kubectl get nvcfbackend -n nvca-operator`."


def check_control_plane(options: Mapping[str, Any]) -> Iterator[Finding]:
    """Check the control plane that `options` (such as `--server`) select, and yield each check's result."""
    with suppress(OSError):
        # Windows has access lists instead of modes, and reports every file as open to all.
        if sys.platform != "win32" and stat.S_IMODE(contexts.path().stat().st_mode) & 0o077:
            yield Finding("warn", "contexts", "Others can read the saved credentials.", f"chmod 600 {contexts.path()}")
    try:
        name, context = resolve_context(**options)
        if not (yield from _check_connection(name, context)):
            return
        with client_for_context(name, context) as client:
            if unready := client.health():
                for service, reason in unready.items():
                    yield Finding("fail", "services", f"{service} is not ready: {reason}", "Its log says more.")
                return
            yield Finding("ok", "services", "Every service is ready.")
            caller = client.caller()
            yield Finding("ok", "credential", f"You are {caller.subject}, of the account {caller.account}.")
            for subject, check in (("clusters", _check_clusters), ("functions", _check_deployments)):
                try:
                    yield from check(client)
                except Forbidden as error:
                    yield Finding("warn", subject, f"The {subject} cannot be checked. {error}")
    except (Unauthenticated, Forbidden) as error:
        yield Finding("fail", "credential", str(error), "Run `fnplane login`, and unset FNPLANE_TOKEN if it is stale.")
    except Error as error:
        yield Finding("fail", "plane", str(error))


def _check_connection(name: str | None, context: Context) -> Generator[Finding, None, bool]:
    """Check the connection to the control plane, and its version, certificate and clock. Yield each result.

    The generator returns True if the server responded and appears to be fnplane. A server that responds with 503 is
    assumed to be fnplane.
    """
    server, options = context.server, http_options(context.server, context.ca_file)
    try:
        with httpx.Client(timeout=10, **options) as http, http.stream("GET", f"{server}/info") as response:
            tls = response.extensions["network_stream"].get_extra_info("ssl_object")
            certificate = tls.getpeercert() if tls else None
            response.read()
    except httpx.HTTPError as error:
        yield Finding("fail", "connection", f"{server} cannot be reached: {error}.", _connection_fix(str(error), name))
        return False
    server_version = ""
    with suppress(ValueError, LookupError, TypeError):
        server_version = response.json()["version"] if response.json()["service"].startswith("fnplane") else ""
    if not server_version and response.status_code != 503:
        yield Finding("fail", "connection", f"The server at {server} is not fnplane.", "Check the host and the port.")
        return False
    yield Finding("ok", "connection", f"{server} answers" + (f", for the context {name}." if name else "."))
    if server_version and server_version != (client_version := version("fnplane")):
        yield Finding(
            "warn",
            "version",
            f"The control plane is {server_version}, and this command {client_version}.",
            "Upgrade the older.",
        )
    if certificate:
        expires_at = datetime.fromtimestamp(ssl.cert_time_to_seconds(certificate["notAfter"]), UTC)
        expires_soon, text = (
            expires_at - datetime.now(UTC) < _EXPIRY_WARNING_PERIOD,
            f"Its certificate lasts until {expires_at:%Y-%m-%d}.",
        )
        yield Finding("warn", "certificate", text, "Renew it.") if expires_soon else Finding("ok", "certificate", text)
    with suppress(KeyError, ValueError):
        if (skew := abs(parsedate_to_datetime(response.headers["date"]) - datetime.now(UTC))) > _MAX_CLOCK_SKEW:
            text = f"Its clock and this machine's are {skew.total_seconds():.0f} s apart."
            yield Finding("warn", "clock", text, "Tokens can then be refused. Turn on NTP on both.")
    return True


def _connection_fix(error: str, name: str | None) -> str:
    """Return advice on how to fix a connection error.

    `name` is the name of the context in use (a saved control plane address and credential).
    """
    if advice := certificate_advice(error):
        return advice
    if "SSL" in error or "disconnected" in error:
        return "Check whether it speaks http:// or https:// on that port."
    if name == contexts.LOCAL:
        return "Start a control plane with `fnplane up`, or name another machine's with `fnplane login`."
    return "Check the address, that the control plane is running, and any firewall between."


def _check_clusters(client: Client) -> Iterator[Finding]:
    if not (clusters := client.clusters()):
        yield Finding("fail", "clusters", "No cluster is open to the account.", "Run `fnplane cluster register`.")
    yield from map(_check_cluster, clusters)


def _check_cluster(cluster: Cluster) -> Finding:
    prefix = f"The cluster {cluster.name}"
    if cluster.last_heard_at is None:
        fix = "Start it as `fnplane cluster register` said, or run `fnplane cluster delete`."
        return Finding("warn", "clusters", f"{prefix} has not been contacted by its agent yet.", fix)
    if cluster.status == "UNHEALTHY":
        reason = cluster.trouble or f"Its agent has been silent since {cluster.last_heard_at:%Y-%m-%d %H:%M %Z}."
        return Finding("fail", "clusters", f"{prefix} is unhealthy. {reason}", _AGENT_HINT)
    if cluster.status != "READY":
        return Finding("warn", "clusters", f"{prefix} is {cluster.status}.", "End its maintenance, when that is done.")
    if not cluster.runtimes:
        fix = "Install Docker or Podman there, or give its agent --allow-process."
        return Finding("warn", "clusters", f"{prefix} has no runtime.", fix)
    free = ", ".join(
        f"{usage['available']} of {usage['capacity']} {gpu}" for gpu, usage in sorted(cluster.gpu_usage.items())
    )
    return Finding("ok", "clusters", f"{prefix} is ready, with {free or 'nothing'} free.")


def _check_deployments(client: Client) -> Iterator[Finding]:
    deployments = client.deployments()
    unhealthy = [
        deployment for deployment in deployments if deployment.troubles or deployment.status in ("ERROR", "DEGRADED")
    ]
    for deployment in unhealthy:
        text = "\n".join(
            [f"{deployment.name} is {deployment.status}.", *(problem.error for problem in deployment.troubles)]
        )
        logs = f"fnplane logs {deployment.name} --version {deployment.version_id[:8]}"
        fix = f"See `{logs}`, and `fnplane cluster gpus` for free GPUs."
        yield Finding("fail" if deployment.status in ("ERROR", "DEGRADED") else "warn", "functions", text, fix)
    # A deployment that is scaled to zero, or has no weight, reports no trouble of its own.
    others = {it.function_id for it in deployments} - {it.function_id for it in unhealthy}
    failing = []
    with suppress(Forbidden):
        failing = [it for it in client.summaries() if it.function_id in others and it.state in _FAILING_STATES]
    for summary in failing:
        text = f"{summary.name} is {summary.state}. {summary.message}"
        yield Finding("warn", "functions", text, f"See `fnplane status {summary.name}`.")
    if not (unhealthy or failing):
        yield Finding("ok", "functions", f"No deployment lacks instances; there are {len(deployments)}.")
