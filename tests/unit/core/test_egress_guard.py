"""Tests of the egress guard, which refuses connections to user-supplied addresses on private networks.

The table-driven tests open no connection. The other tests connect only to listeners that they start themselves.
"""

import asyncio
import socket

import httpx2 as httpx
import pytest

from fnplane_core.net import egress_http
from fnplane_core.net.egress import AllowedHost, EgressDenied, EgressGuard
from fnplane_core.net.egress_http import guarded_client
from tests.support.otlp import OtlpSink
from tests.support.servers.certificates import make_certificates

EMPTY_GZIP = b"\x1f\x8b\x08\0\0\0\0\0\0\x03\x03\0\0\0\0\0\0\0\0\0"
DENIED_HOSTS = """
    127.0.0.1 127.9.9.9 0.0.0.0 0 10.0.0.1 172.16.0.1 192.168.1.1 169.254.1.1 100.64.0.1 192.0.0.9 198.18.0.1 224.0.0.1
    255.255.255.255 2130706433 0x7f.1 0177.0.0.1 127.1 localhost LOCALHOST. a.localhost :: ::1 fe80::1 fd00::1 fec0::1
    ff02::1 ::ffff:127.0.0.1 ::ffff:a00:1 ::10.0.0.1 64:ff9b::a00:1 64:ff9b:1::1 2002:a00:1:: 2001::1
"""


@pytest.mark.parametrize("host", DENIED_HOSTS.split())
def test_internal_address_is_denied_in_every_notation(host):
    with pytest.raises(EgressDenied, match="FNPLANE_ALLOWED_HOSTS="):
        EgressGuard(()).check(host, 443)


@pytest.mark.parametrize("host", ["8.8.8.8", "172.32.0.1", "2600::1", "::ffff:8.8.8.8", "64:ff9b::808:808", "a.test"])
def test_a_public_address_passes(host):
    assert EgressGuard(()).check(host, 443) is None


@pytest.mark.parametrize(
    ("entry", "permitted", "denied"),
    [
        ("10.0.0.5", ("::ffff:10.0.0.5", 1), ("10.0.0.6", 1)),
        ("10.0.0.5:5000", ("10.0.0.5", 5000), ("10.0.0.5", 22)),
        ("10.0.0.0/24", ("10.0.0.9", 1), ("10.0.1.9", 1)),
        ("[fd00::1]:4317", ("fd00::1", 4317), ("fd00::1", 22)),
        ("LocalHost", ("localhost.", 1), ("a.localhost", 1)),
    ],
)
def test_an_allowance_opens_only_what_it_names(entry, permitted, denied):
    EgressGuard((entry,)).check(*permitted)
    with pytest.raises(EgressDenied):
        EgressGuard((entry,)).check(*denied)


@pytest.mark.parametrize("entry", ["http://otel", "*", "otel:99999", "10.0.0.1/8", "otel/v1"])
def test_a_bad_allowance_is_refused(entry):
    with pytest.raises(ValueError, match="is not a host"):
        AllowedHost.parse(entry)


@pytest.fixture
def dns_records(monkeypatch):
    """A dictionary that decides what DNS lookups return during the test.

    It maps each host name to a list of responses, and each response is a list of IP addresses. Every lookup takes the
    next response, so a name can resolve differently each time.
    """
    records, real_getaddrinfo = {}, socket.getaddrinfo

    def look_up(host, *args, **options):
        return [each for address in records[host].pop(0) for each in real_getaddrinfo(address, *args, **options)]

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    return records


async def test_a_name_is_dialled_at_the_address_that_was_checked(dns_records):
    with OtlpSink() as allowed, OtlpSink("127.0.0.2", allowed.server_port) as internal:
        dns_records["moving.test"] = [["127.0.0.1"], ["127.0.0.2"], ["127.0.0.1", "127.0.0.2"]]
        url, options = f"http://moving.test:{allowed.server_port}/v1/logs", {"headers": {"connection": "close"}}
        async with guarded_client(EgressGuard(("127.0.0.1",))) as http:
            assert (await http.post(url, content=EMPTY_GZIP, **options)).is_success
            for _ in range(2):
                with pytest.raises(EgressDenied):
                    await http.post(url, content=EMPTY_GZIP, **options)
        assert (allowed.connections, internal.connections) == (1, 0)


async def test_neither_a_redirect_nor_a_proxy_bypasses_the_guard(monkeypatch):
    with OtlpSink() as allowed, OtlpSink() as internal:
        for name in ("http_proxy", "all_proxy"):
            monkeypatch.setenv(name, internal.url)
        monkeypatch.setenv("no_proxy", "")
        allowed.answer = lambda it: it.reply(307, location=internal.url, **{"set-cookie": "a=b"})
        async with guarded_client(EgressGuard((f"127.0.0.1:{allowed.server_port}",))) as http:
            with pytest.raises(EgressDenied):
                await http.post(allowed.url, content=EMPTY_GZIP, follow_redirects=True)
            assert not http.cookies
        assert (allowed.requests, internal.connections) == (1, 0)


async def test_tls_checks_the_name_though_the_address_is_dialled(tmp_path, monkeypatch, dns_records):
    certificates = make_certificates(tmp_path, "right.test")
    serving = certificates.server_context()
    monkeypatch.setenv("SSL_CERT_FILE", str(certificates.ca_file))
    monkeypatch.setattr(egress_http, "_ssl_context", egress_http._ssl_context.__wrapped__)
    dns_records |= {"right.test": [["127.0.0.1"]], "wrong.test": [["127.0.0.1"]]}
    with OtlpSink(tls=serving) as sink:
        async with guarded_client(EgressGuard(("127.0.0.1",))) as http:
            assert (await http.post(f"https://right.test:{sink.server_port}/v1/logs", content=EMPTY_GZIP)).is_success
            with pytest.raises(httpx.ConnectError, match="CERTIFICATE_VERIFY_FAILED"):
                await http.post(f"https://wrong.test:{sink.server_port}/v1/logs", content=EMPTY_GZIP)


async def test_request_cancelled_in_the_handshake_closes_its_connection():
    callers = asyncio.Queue()
    async with (
        await asyncio.start_server(lambda *ends: callers.put_nowait(ends), "127.0.0.1") as silent,
        guarded_client(EgressGuard(("127.0.0.1",))) as http,
        asyncio.timeout(30),
    ):
        request = asyncio.create_task(http.get(f"https://127.0.0.1:{silent.sockets[0].getsockname()[1]}", timeout=None))
        reader, writer = await callers.get()
        await reader.read(1)
        request.cancel()
        await reader.read()
        assert reader.at_eof()
        writer.close()
        await asyncio.wait([request])
