"""Tests of the egress guard on addresses that tenants supply.

The table tests open no connection, and the others connect only to listeners that they start.
"""

import asyncio
import socket
import ssl

import httpx
import pytest

from fnplane_core import outbound_http
from fnplane_core.outbound import Allowance, Barred, Outbound
from fnplane_core.outbound_http import guarded_client
from tests.e2e.otlp import Sink
from tests.servers.certificates import make_certificates

EMPTY = b"\x1f\x8b\x08\0\0\0\0\0\0\x03\x03\0\0\0\0\0\0\0\0\0"
BARRED = """
    127.0.0.1 127.9.9.9 0.0.0.0 0 10.0.0.1 172.16.0.1 192.168.1.1 169.254.1.1 100.64.0.1 192.0.0.9 198.18.0.1 224.0.0.1
    255.255.255.255 2130706433 0x7f.1 0177.0.0.1 127.1 localhost LOCALHOST. a.localhost :: ::1 fe80::1 fd00::1 fec0::1
    ff02::1 ::ffff:127.0.0.1 ::ffff:a00:1 ::10.0.0.1 64:ff9b::a00:1 64:ff9b:1::1 2002:a00:1:: 2001::1
"""


@pytest.mark.parametrize("host", BARRED.split())
def test_an_inner_address_is_barred_in_every_spelling(host):
    with pytest.raises(Barred, match="FNPLANE_ALLOWED_HOSTS="):
        Outbound(()).check(host, 443)


@pytest.mark.parametrize("host", ["8.8.8.8", "172.32.0.1", "2600::1", "::ffff:8.8.8.8", "64:ff9b::808:808", "a.test"])
def test_a_public_address_passes(host):
    assert Outbound(()).check(host, 443) is None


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
    Outbound((entry,)).check(*permitted)
    with pytest.raises(Barred):
        Outbound((entry,)).check(*denied)


@pytest.mark.parametrize("entry", ["http://otel", "*", "otel:99999", "10.0.0.1/8", "otel/v1"])
def test_a_bad_allowance_is_refused(entry):
    with pytest.raises(ValueError, match="is not a host"):
        Allowance.parse(entry)


@pytest.fixture
def names(monkeypatch):
    """A fake resolver's records. Each host name maps to a queue of address lists, one for each lookup."""
    answers, real = {}, socket.getaddrinfo

    def look_up(host, *args, **options):
        return [each for address in answers[host].pop(0) for each in real(address, *args, **options)]

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    return answers


async def test_a_name_is_dialled_at_the_address_that_was_checked(names):
    with Sink() as allowed, Sink("127.0.0.2", allowed.server_port) as inner:
        names["moving.test"] = [["127.0.0.1"], ["127.0.0.2"], ["127.0.0.1", "127.0.0.2"]]
        url, options = f"http://moving.test:{allowed.server_port}/v1/logs", {"headers": {"connection": "close"}}
        async with guarded_client(Outbound(("127.0.0.1",))) as http:
            assert (await http.post(url, content=EMPTY, **options)).is_success
            for _ in range(2):
                with pytest.raises(Barred):
                    await http.post(url, content=EMPTY, **options)
        assert (allowed.connections, inner.connections) == (1, 0)


async def test_neither_a_redirect_nor_a_proxy_leads_past_the_guard(monkeypatch):
    with Sink() as allowed, Sink() as inner:
        for name in ("http_proxy", "all_proxy"):
            monkeypatch.setenv(name, inner.url)
        monkeypatch.setenv("no_proxy", "")
        allowed.answer = lambda it: it.reply(307, location=inner.url, **{"set-cookie": "a=b"})
        async with guarded_client(Outbound((f"127.0.0.1:{allowed.server_port}",))) as http:
            with pytest.raises(Barred):
                await http.post(allowed.url, content=EMPTY, follow_redirects=True)
            assert not http.cookies
        assert (allowed.requests, inner.connections) == (1, 0)


async def test_tls_checks_the_name_though_the_address_is_dialled(tmp_path, monkeypatch, names):
    certificates, serving = make_certificates(tmp_path, "right.test"), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    serving.load_cert_chain(certificates.cert_file, certificates.key_file)
    monkeypatch.setenv("SSL_CERT_FILE", str(certificates.ca_file))
    monkeypatch.setattr(outbound_http, "_trust", outbound_http._trust.__wrapped__)
    names |= {"right.test": [["127.0.0.1"]], "wrong.test": [["127.0.0.1"]]}
    with Sink(tls=serving) as sink:
        async with guarded_client(Outbound(("127.0.0.1",))) as http:
            assert (await http.post(f"https://right.test:{sink.server_port}/v1/logs", content=EMPTY)).is_success
            with pytest.raises(httpx.ConnectError, match="CERTIFICATE_VERIFY_FAILED"):
                await http.post(f"https://wrong.test:{sink.server_port}/v1/logs", content=EMPTY)


async def test_a_request_that_is_cancelled_in_the_handshake_hangs_up():
    callers = asyncio.Queue()
    async with (
        await asyncio.start_server(lambda *ends: callers.put_nowait(ends), "127.0.0.1") as silent,
        guarded_client(Outbound(("127.0.0.1",))) as http,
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
