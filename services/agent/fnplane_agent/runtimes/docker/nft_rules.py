"""Generates the nftables rules for a cluster's container networks.

The rules have their own table, so they survive a restart of the engine, which rewrites only its own chains. They can
only block traffic: what they accept must still pass the engine's rules and the host's.
"""

from collections.abc import Collection, Iterable
from ipaddress import IPv4Network, IPv6Network, ip_network

Network = IPv4Network | IPv6Network
AllowedDestination = tuple[Network, int | None]
"""A network that the operator allows containers to reach, and the allowed port, or None for all ports."""

# Link-local addresses, and the other addresses at which clouds serve a machine's credentials.
_METADATA_NETWORKS = [
    ip_network(cidr)
    for cidr in (
        *("169.254.0.0/16", "100.100.100.200/32", "168.63.129.16/32", "192.0.0.192/32"),
        *("fe80::/10", "fd00:ec2::/32", "fd20:ce::254/128"),
    )
]


def removal_script(table: str) -> str:
    """Return a script that deletes the table. It declares the table first, so it succeeds if there is none."""
    return f"table inet {table}\ndelete table inet {table}\n"


def ruleset_script(
    table: str,
    bridges: Collection[str],
    allowed: Collection[AllowedDestination],
    denied: Iterable[Network],
    agent_uid: int,
) -> str:
    """Return a script that replaces the cluster's table in one transaction.

    A wide allowed network, such as 0.0.0.0/0, does not give access to a cloud metadata address.
    """
    cluster_bridges = _nft_set(f'"{bridge}"' for bridge in bridges)
    same_bridge = _nft_set(f'"{bridge}" . "{bridge}"' for bridge in bridges)
    allowed_metadata = [
        (network, port)
        for network, port in allowed
        if any(network[0] in metadata and network[-1] in metadata for metadata in _METADATA_NETWORKS)
    ]
    outgoing = [
        "ct direction reply accept",
        "meta l4proto { tcp, udp } th dport 53 accept",  # The DNS server is often the host, or link-local.
        *map(_accept_rule, allowed_metadata),
        *map(_refuse_rule, _METADATA_NETWORKS),
        *map(_accept_rule, allowed),
        *map(_refuse_rule, denied),
    ]
    newline = "\n"
    return f"""{removal_script(table)}
table inet {table} {{
    chain refuse {{
        ct state invalid drop comment "a reset for a stray packet would end its connection"
        meta l4proto tcp reject with tcp reset
        reject
    }}
    chain outgoing {{
        {newline.join(outgoing)}
    }}
    chain input {{
        type filter hook input priority -10
        iifname != {cluster_bridges} accept
        icmpv6 type {{ nd-neighbor-solicit, nd-neighbor-advert }} accept
        jump outgoing
        goto refuse
    }}
    chain forward {{
        type filter hook forward priority -10
        iifname . oifname {same_bridge} accept
        oifname {cluster_bridges} ct direction reply accept
        oifname {cluster_bridges} goto refuse
        iifname != {cluster_bridges} accept
        jump outgoing
        ct status dnat goto refuse comment "a port of the host that leads to another container"
    }}
    chain output {{
        type filter hook output priority -10
        oifname {cluster_bridges} ct direction original meta skuid != {_nft_set(map(str, {0, agent_uid}))} goto refuse
    }}
}}
"""


def _nft_set(elements: Iterable[str]) -> str:
    return f"{{ {', '.join(sorted(elements))} }}"


def _family(network: Network) -> str:
    return "ip" if network.version == 4 else "ip6"


def _accept_rule(destination: AllowedDestination) -> str:
    """Return the rules that accept traffic to a destination.

    They match the address that the container connected to, before any NAT on the host.
    """
    network, port = destination
    ports = [f"meta l4proto {protocol} ct original proto-dst {port}" for protocol in ("tcp", "udp")] if port else [""]
    return "\n".join(f"ct original {_family(network)} daddr {network} {on_port} accept" for on_port in ports)


def _refuse_rule(network: Network) -> str:
    return f"{_family(network)} daddr {network} goto refuse"
