"""Provides cluster DNS with dnsmasq on the node, updated from watches of Services and EndpointSlices."""

import json
import subprocess
import tempfile
import threading
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.support.commands import environment
from tests.support.kubernetes.cluster import NODE_ADDRESS
from tests.support.servers.programs import install_debian_packages

KUBELET = {"clusterDNS": [NODE_ADDRESS], "clusterDomain": "cluster.local"}
_WATCHED = {"services": "/api/v1/services", "endpoints": "/apis/discovery.k8s.io/v1/endpointslices"}


@contextmanager
def cluster_dns(cluster):
    install_debian_packages({"/usr/sbin/dnsmasq": "dnsmasq-base"})
    with ExitStack() as undo, cluster.host.entered():
        hosts = Path(undo.enter_context(tempfile.TemporaryDirectory(dir=cluster.directory)))

        def start(*command, **options):
            # The kernel kills each child when this thread ends, however it ends.
            command = ["setpriv", "--pdeathsig", "KILL", *command]
            return subprocess.Popen(command, env=environment(**cluster.variables), **options)

        listen_options = [
            f"--listen-address={NODE_ADDRESS}",
            "--bind-interfaces",
            f"--hostsdir={hosts}",
            "--local=/cluster.local/",
        ]
        isolation_options = ["--no-daemon", "--conf-file=/dev/null", "--no-resolv", "--no-hosts"]
        undo.callback(
            undo.enter_context(
                start("/usr/sbin/dnsmasq", *listen_options, *isolation_options, stderr=subprocess.DEVNULL)
            ).kill
        )
        for kind, path in _WATCHED.items():
            command = ["kubectl", "get", "--raw", f"{path}?watch&resourceVersion=0&timeoutSeconds=86400"]
            watch = undo.enter_context(start(*command, stdout=subprocess.PIPE))
            follower = threading.Thread(target=_follow, args=(watch.stdout, hosts, kind))
            follower.start()
            undo.callback(follower.join)
            undo.callback(watch.kill)
        yield


def _follow(lines, hosts, kind):
    for line in lines:
        if line.endswith(b"\n"):
            event = json.loads(line)
            meta = event["object"]["metadata"]
            records = () if event["type"] == "DELETED" else _records(event["object"])
            suffix = f"{meta['namespace']}.svc.cluster.local"
            draft = hosts / f".{kind}"
            draft.write_text("".join(f"{address} {name}.{suffix}\n" for address, name in records))
            draft.replace(hosts / f"{kind}-{meta['namespace']}-{meta['name']}")


def _records(resource):
    labels = resource["metadata"].get("labels", {})
    if resource["kind"] == "Service" and resource["spec"]["clusterIP"] != "None":
        yield resource["spec"]["clusterIP"], resource["metadata"]["name"]
    if "service.kubernetes.io/headless" in labels:
        service = labels["kubernetes.io/service-name"]
        for endpoint in resource.get("endpoints") or ():
            if endpoint["conditions"]["ready"]:
                yield endpoint["addresses"][0], service
                if "hostname" in endpoint:
                    yield endpoint["addresses"][0], f"{endpoint['hostname']}.{service}"
