"""Generates the nftables rules for a cluster's container networks.

The rules are in a table of their own. Docker and Podman rewrite only their own chains when they restart, so these rules
survive that. The rules can block traffic, but cannot force it through: a packet that they accept must still pass the
other firewall rules on the host.
"""

from collections.abc import Collection, Iterable
from ipaddress import IPv4Network, IPv6Network, ip_network

Network = IPv4Network | IPv6Network
AllowedDestination = tuple[Network, int | None]
"""A destination that the cluster's administrator lets containers reach: an IP network and a port.

A port of None allows every port.
"""

# Link-local addresses, and the other addresses at which clouds serve a machine's credentials.
_METADATA_NETWORKS = [
    ip_network(cidr)
    for cidr in (
        *("169.254.0.0/16", "100.100.100.200/32", "168.63.129.16/32", "192.0.0.192/32"),
        *("fe80::/10", "fd00:ec2::/32", "fd20:ce::254/128"),
    )
]


def removal_script(table: str) -> str:
    """Return a script that deletes the nftables table named `table`.

    The script first declares the table, so that the deletion succeeds even if the table did not exist.
    """
    return f"table inet {table}\ndelete table inet {table}\n"


def ruleset_script(
    table: str,
    bridges: Collection[str],
    allowed: Collection[AllowedDestination],
    denied: Iterable[Network],
    agent_uid: int,
) -> str:
    """Return an nftables script that replaces the cluster's firewall rules in one transaction.

    Containers may reach the networks in `allowed`. But a wide network, such as 0.0.0.0/0, does not open the addresses
    of cloud metadata services. Those must be listed specifically. The DNS port is open on every address.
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
    """Return the nftables rules that let containers connect to `destination`.

    The rules match the address that a container originally connected to, so they still apply if NAT on the host
    rewrites that address.
    """
    network, port = destination
    ports = [f"meta l4proto {protocol} ct original proto-dst {port}" for protocol in ("tcp", "udp")] if port else [""]
    return "\n".join(f"ct original {_family(network)} daddr {network} {on_port} accept" for on_port in ports)


def _refuse_rule(network: Network) -> str:
    return f"{_family(network)} daddr {network} goto refuse"
