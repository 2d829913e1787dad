"""Tests of replacing a CA bundle while clients keep running."""

import asyncio

import httpx2 as httpx
import pytest

from fnplane_contracts.errors import Misconfigured
from fnplane_core.bus.nats import NatsBus
from fnplane_core.net.trust import ReloadingTrustContext
from fnplane_core.server.tls import ReloadingCertificate
from tests.support.bus_health import bus_error
from tests.support.servers import NatsServer
from tests.support.servers.certificates import make_certificates
from tests.support.waiting import eventually

BROKEN = {
    "empty": lambda good: "",
    "text": lambda good: "no certificate",
    "cut short": lambda good: good + good[: len(good) // 2],
}


@pytest.fixture
def old(tmp_path):
    return make_certificates(tmp_path / "old")


@pytest.fixture
def new(tmp_path):
    return make_certificates(tmp_path / "new")


async def serve(files):
    async def respond(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 204 No Content\r\nconnection: close\r\n\r\n")
        writer.close()

    return await asyncio.start_server(
        respond, "127.0.0.1", 0, ssl=ReloadingCertificate(files.cert_file, files.key_file).context
    )


async def test_new_connections_use_the_latest_valid_bundle(old, new, caplog):
    file, old_bundle, new_bundle = old.ca_file, old.ca_file.read_text(), new.ca_file.read_text()
    trust = ReloadingTrustContext(file, "--ca-file")
    async with await serve(old) as first, await serve(new) as second, httpx.AsyncClient(verify=trust) as http:

        async def trusts(server):
            try:
                return (await http.get(f"https://127.0.0.1:{server.sockets[0].getsockname()[1]}")).is_success
            except httpx.ConnectError:
                return False

        assert (await trusts(first), await trusts(second)) == (True, False)
        file.write_text(f"# Főtanúsítvány\n{old_bundle}{new_bundle}", encoding="utf-8")
        assert (await trusts(first), await trusts(second)) == (True, True)
        file.write_text(new_bundle)
        assert (await trusts(first), await trusts(second)) == (False, True)
        for corrupt in BROKEN.values():
            file.write_text(corrupt(old_bundle))
            assert (await trusts(first), await trusts(second), trust.bundle()) == (False, True, new_bundle)
        file.unlink()
        assert await trusts(second)
    assert caplog.text.count("The last good authorities stay in use") == 2


@pytest.mark.parametrize("corrupt", BROKEN.values(), ids=BROKEN)
def test_broken_bundle_is_refused_at_startup(old, corrupt):
    old.ca_file.write_text(corrupt(old.ca_file.read_text()))
    with pytest.raises(Misconfigured, match=r"--ca-file \S+ cannot be used: it is not a whole bundle"):
        ReloadingTrustContext(old.ca_file, "--ca-file")


@pytest.mark.real
async def test_a_bus_client_connects_once_its_bundle_has_the_servers_root(old, new):
    with NatsServer(f'tls {{cert_file: "{new.cert_file}", key_file: "{new.key_file}"}}') as server:
        bus = NatsBus(
            server.url.replace("nats:", "tls:"), name="test", tls=ReloadingTrustContext(old.ca_file, "--ca-file")
        )
        try:
            await eventually(lambda: "CERTIFICATE_VERIFY_FAILED" in bus_error(bus))
            old.ca_file.write_text(new.ca_file.read_text())
            await eventually(lambda: not bus_error(bus))
        finally:
            await bus.close()
