"""The NetworkPolicies of the namespaces in which instances run. Traffic that they do not allow is denied."""

import asyncio
import re
import socket
from collections.abc import Iterable, Mapping
from contextlib import suppress
from ipaddress import ip_address, ip_network
from urllib.parse import urlsplit

from fnplane_agent.runtimes.kubernetes.specs.plan import object_metadata
from fnplane_contracts.errors import Unavailable
from fnplane_core.net.egress import AllowedHost, AllowedHosts
from fnplane_kube.client import KubernetesClient, Manifest
from fnplane_kube.names import CHART_LABEL, MANAGED, WORKLOAD_NAMESPACE, chart_namespace
from fnplane_kube.objects import NetworkPolicy, Service
from fnplane_kube.options import NetworkOptions

_LINK_LOCAL = [ip_network("169.254.0.0/16"), ip_network("fe80::/10")]  # Cloud metadata services are here.
_CONTROL_PLANE_POLICY = "allow-egress-control-plane"
_DEFAULT_PORTS = {"http": 80, "https": 443, "nats": 4222, "tls": 4222}
_SERVICE_HOST = re.compile(r"([^.]+)\.([^.]+)\.svc(\..*)?")


async def desired_policies(
    kubernetes: KubernetesClient, options: NetworkOptions, control_plane_urls: Iterable[str], allowed: AllowedHosts
) -> dict[str, Manifest]:
    """Return the NetworkPolicy specs for a namespace in which instances run, keyed by policy name.

    `control_plane_urls` are the URLs that the pods' sidecars connect to. The policies contain the IP addresses of those
    URLs. The addresses can change, so call this periodically.
    """
    urls = map(urlsplit, dict.fromkeys(control_plane_urls))
    rules = [await _egress_rule(kubernetes, url.hostname or "", url.port or _DEFAULT_PORTS[url.scheme]) for url in urls]
    specs = base_policies(options, [rule for rule in rules if rule["to"]])
    if allowed_rules := [
        rule for entry in allowed if (rule := await _allowed_host_rule(kubernetes, AllowedHost.parse(entry)))
    ]:
        specs["allow-egress-allowed-hosts"] = {"policyTypes": ["Egress"], "egress": allowed_rules}
    return specs


async def apply_policies(kubernetes: KubernetesClient, namespace: str, specs: Mapping[str, Manifest]) -> None:
    """Apply these policies in a namespace, and delete any other policy that fnplane manages there."""
    for name, spec in specs.items():
        await kubernetes.apply(policy_manifest(object_metadata(name, namespace=namespace), spec))
    existing, _ = await kubernetes.find(NetworkPolicy, namespace=namespace, labels=MANAGED)
    for name in {each.metadata.name for each in existing} - specs.keys():
        await kubernetes.delete(NetworkPolicy, name, namespace)


def policy_manifest(meta: Manifest, spec: Manifest) -> Manifest:
    full_spec: Manifest = {"podSelector": {}} | spec
    return {"apiVersion": NetworkPolicy.api_version, "kind": "NetworkPolicy", "metadata": meta, "spec": full_spec}


def chart_policies(shared: Mapping[str, Manifest], instance_id: str, *, has_sidecars: bool) -> dict[str, Manifest]:
    """Return the NetworkPolicy specs for a Helm chart's namespace, keyed by policy name.

    The result has the policies in `shared`, which all instances get. It adds that the chart's pods may reach each
    other, and that the worker pod that relays calls may reach them.

    The shared policy that allows connections to the control plane is left out unless `has_sidecars` is true. That flag
    says that fnplane has added containers to the pods, to download models or upload a task's results.
    """
    same_namespace: Manifest = {"podSelector": {}}
    worker_pod = {"podSelector": {"matchLabels": {CHART_LABEL: instance_id}}}
    callers = [same_namespace, _namespace_peer(WORKLOAD_NAMESPACE) | worker_pod]
    return {name: spec for name, spec in shared.items() if has_sidecars or name != _CONTROL_PLANE_POLICY} | {
        "allow-egress-intra-namespace": {"policyTypes": ["Egress"], "egress": [{"to": [same_namespace]}]},
        "allow-ingress-own-instance": {"policyTypes": ["Ingress"], "ingress": [{"from": callers}]},
    }


def worker_policy(instance_id: str) -> Manifest:
    """Return the NetworkPolicy spec that lets a chart's worker pod connect to that chart's namespace."""
    return {
        "podSelector": {"matchLabels": {CHART_LABEL: instance_id}},
        "policyTypes": ["Egress"],
        "egress": [{"to": [_namespace_peer(chart_namespace(instance_id))]}],
    }


def base_policies(options: NetworkOptions, control_plane_rules: list[Manifest]) -> dict[str, Manifest]:
    """Return the basic NetworkPolicy specs for instances' pods, keyed by policy name.

    They let pods reach DNS, the internet and the control plane, and let Prometheus scrape the pods. The custom policies
    from the cluster's settings are included too.
    """
    blocked = [*options.cluster_network_cidrs, *_LINK_LOCAL]
    internet = [
        {"ipBlock": {"cidr": everything, "except": [str(each) for each in blocked if each.version == version]}}
        for version, everything in ((4, "0.0.0.0/0"), (6, "::/0"))
        if ip_network(everything) not in blocked
    ]
    dns = {"to": [_namespace_peer("kube-system")], "ports": [{"protocol": each, "port": 53} for each in ("UDP", "TCP")]}
    scrapes = {"from": [_namespace_peer("monitoring")], "ports": [{"port": "worker-metrics"}]}
    return {
        "allow-egress-internet-no-internal-no-api": {
            "policyTypes": ["Egress"],
            "egress": [dns, *([{"to": internet}] if internet else [])],  # A rule with no peers would allow everything.
        },
        _CONTROL_PLANE_POLICY: {"policyTypes": ["Egress"], "egress": control_plane_rules},
        "allow-ingress-monitoring": {"policyTypes": ["Ingress"], "ingress": [scrapes]},
        **{f"nvcf-custom-{name}": spec for name, spec in options.custom_policies.items()},
    }


async def _allowed_host_rule(kubernetes: KubernetesClient, allowance: AllowedHost) -> Manifest | None:
    """Return the egress rule that lets instances' pods reach one entry of the `allowed_hosts` setting.

    Return None if the entry is a host name for which no usable IP address is found.

    A pod's sidecar needs such a rule in order to export telemetry to a private host. A NetworkPolicy applies to the
    whole pod, so the function can reach that host too.
    """
    host, port = allowance.host, allowance.port
    if not isinstance(host, str):
        excluded = [str(it) for it in _LINK_LOCAL if it[0] in host and it.prefixlen > host.prefixlen]
        return {"to": [{"ipBlock": {"cidr": str(host), "except": excluded}}], "ports": [{"port": port}] if port else []}
    with suppress(Unavailable):  # The host may be a registry that only the nodes can resolve.
        rule = await _egress_rule(kubernetes, host, port)
        return rule if rule["to"] else None
    return None


async def _egress_rule(kubernetes: KubernetesClient, host: str, port: int | None) -> Manifest:
    """Return an egress rule for a host and port. Raises `Unavailable` if the host cannot be resolved."""
    # Network policies match a Service's pods and their ports, never the Service's own address.
    if (service_match := _SERVICE_HOST.fullmatch(host)) and (
        service := await kubernetes.get(Service, service_match[1], service_match[2])
    ):
        targets = [{"port": each.target_port} for each in service.spec.ports if port in (None, each.port)]
        if service.spec.selector and targets:
            pods = _namespace_peer(service_match[2]) | {"podSelector": {"matchLabels": service.spec.selector}}
            return {"to": [pods], "ports": targets}
    try:
        address_infos = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except OSError as error:
        raise Unavailable(f"{host} cannot be resolved: {error.strerror}.") from error
    addresses = sorted(
        {str(ip_network(each[4][0])) for each in address_infos if not ip_address(each[4][0]).is_link_local}
    )
    return {"to": [{"ipBlock": {"cidr": address}} for address in addresses], "ports": [{"port": port}] if port else []}


def _namespace_peer(name: str) -> Manifest:
    return {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": name}}}
