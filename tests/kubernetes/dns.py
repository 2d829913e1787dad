"""Provides cluster DNS with dnsmasq on the node, updated from watches of Services and EndpointSlices."""

import json
import subprocess
import tempfile
import threading
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.containers.packages import need
from tests.e2e.commands import environment
from tests.kubernetes.cluster import NODE

KUBELET = {"clusterDNS": [NODE], "clusterDomain": "cluster.local"}
_WATCHED = {"services": "/api/v1/services", "endpoints": "/apis/discovery.k8s.io/v1/endpointslices"}


@contextmanager
def dns_of(cluster):
    need({"/usr/sbin/dnsmasq": "dnsmasq-base"})
    with ExitStack() as undo, cluster.host.entered():
        hosts = Path(undo.enter_context(tempfile.TemporaryDirectory(dir=cluster.directory)))

        def start(*command, **options):
            # The kernel kills each child when this thread ends, however it ends.
            command = ["setpriv", "--pdeathsig", "KILL", *command]
            return subprocess.Popen(command, env=environment(**cluster.variables), **options)

        where = [f"--listen-address={NODE}", "--bind-interfaces", f"--hostsdir={hosts}", "--local=/cluster.local/"]
        alone = ["--no-daemon", "--conf-file=/dev/null", "--no-resolv", "--no-hosts"]
        undo.callback(undo.enter_context(start("/usr/sbin/dnsmasq", *where, *alone, stderr=subprocess.DEVNULL)).kill)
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


def _records(found):
    labels = found["metadata"].get("labels", {})
    if found["kind"] == "Service" and found["spec"]["clusterIP"] != "None":
        yield found["spec"]["clusterIP"], found["metadata"]["name"]
    if "service.kubernetes.io/headless" in labels:
        service = labels["kubernetes.io/service-name"]
        for endpoint in found.get("endpoints") or ():
            if endpoint["conditions"]["ready"]:
                yield endpoint["addresses"][0], service
                if "hostname" in endpoint:
                    yield endpoint["addresses"][0], f"{endpoint['hostname']}.{service}"
