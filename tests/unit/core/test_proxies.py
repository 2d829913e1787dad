"""Tests of which `X-Forwarded-*` headers a server believes, and of what it tells the next one."""

from ipaddress import ip_network

import pytest

from fnplane_contracts.errors import Misconfigured
from fnplane_core.server.proxies import behind_proxies, caller_headers, request_origin
from fnplane_core.settings import load
from fnplane_launcher.network import ListenSettings

FORWARDED = [
    ("x-forwarded-for", "198.51.100.1, 192.0.2.7"),
    ("x-forwarded-proto", "https"),
    ("x-forwarded-host", "plane.example:8443"),
    ("x-forwarded-user", "ada"),
    ("x-forwarded-port", "1"),
]


def seen(peer, headers, hops=1):
    """Return the origin of a request from `peer`, and the headers that describe its caller."""
    encoded = [(name.encode(), value.encode()) for name, value in [("host", "inner:8080"), *headers]]
    scope = {"client": (peer, 1234), "scheme": "http", "headers": encoded}
    behind_proxies(lambda *_: None, [ip_network("10.0.0.0/8")], hops)(scope, None, None)
    return request_origin(scope), {name.decode(): value.decode() for name, value in caller_headers(scope)}


@pytest.mark.parametrize("proxy", ["10.1.1.1", "::ffff:10.1.1.1"])
def test_a_trusted_proxy_names_the_caller(proxy):
    assert seen(proxy, FORWARDED) == (
        "https://plane.example:8443",
        {"x-forwarded-for": "192.0.2.7", "x-forwarded-proto": "https", "x-forwarded-user": "ada"},
    )


@pytest.mark.parametrize("peer", ["127.0.0.1", "192.0.2.9", "2001:db8::1"])
def test_any_other_peer_is_the_caller(peer):
    assert seen(peer, FORWARDED) == ("http://inner:8080", {"x-forwarded-for": peer, "x-forwarded-proto": "http"})


@pytest.mark.parametrize(
    ("lines", "hops", "caller"),
    [
        (["198.51.100.1, 10.2.2.2"], 1, "10.2.2.2"),  # A caller in the trusted network cannot forge an entry either.
        (["198.51.100.1, 192.0.2.7, 10.2.2.2"], 2, "192.0.2.7"),
        (["198.51.100.1, 192.0.2.7", "10.2.2.2"], 2, "192.0.2.7"),
        (["192.0.2.7"], 3, "192.0.2.7"),
        (["192.0.2.7:4711"], 1, "192.0.2.7"),
        (["[2001:db8::1]:4711"], 1, "2001:db8::1"),
        (["fe80::1%<script>"], 1, "fe80::1"),
        (["unknown"], 1, "10.1.1.1"),
        ([""], 1, "10.1.1.1"),
    ],
)
def test_the_caller_is_counted_from_the_end_of_the_list(lines, hops, caller):
    assert seen("10.1.1.1", [("x-forwarded-for", line) for line in lines], hops)[1]["x-forwarded-for"] == caller


def test_underscores_and_malformed_hosts_are_not_believed_even_from_a_trusted_proxy():
    headers = [("x_forwarded_for", "192.0.2.7"), ("x-forwarded_proto", "https"), ("x-forwarded-host", "a/b?c")]
    assert seen("10.1.1.1", headers) == (
        "http://localhost",
        {"x-forwarded-for": "10.1.1.1", "x-forwarded-proto": "http"},
    )


def test_the_setting_lists_addresses_and_networks():
    networks = load(ListenSettings, trusted_proxies="127.0.0.1, fc00::/7").trusted_proxies
    assert networks == (ip_network("127.0.0.1/32"), ip_network("fc00::/7"))
    with pytest.raises(Misconfigured, match=r"FNPLANE_TRUSTED_PROXIES: .* network"):
        load(ListenSettings, trusted_proxies="gateway")
