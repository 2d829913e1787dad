"""Tests of replacing a CA bundle while clients keep running."""

import asyncio

import httpx
import pytest

from fnplane_core.bus.nats import NatsBus
from fnplane_core.errors import Misconfigured, Unavailable
from fnplane_core.service.tls import Certificate
from fnplane_core.trust import Trust
from tests.servers import NatsServer
from tests.servers.certificates import make_certificates
from tests.waiting import eventually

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
    async def answer(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 204 No Content\r\nconnection: close\r\n\r\n")
        writer.close()

    return await asyncio.start_server(answer, "127.0.0.1", 0, ssl=Certificate(files.cert_file, files.key_file).context)


async def test_new_connections_follow_the_file_and_a_broken_one_changes_nothing(old, new, caplog):
    file, was, will_be = old.ca_file, old.ca_file.read_text(), new.ca_file.read_text()
    trust = Trust(file, "--ca-file")
    async with await serve(old) as first, await serve(new) as second, httpx.AsyncClient(verify=trust) as http:

        async def trusts(server):
            try:
                return (await http.get(f"https://127.0.0.1:{server.sockets[0].getsockname()[1]}")).is_success
            except httpx.ConnectError:
                return False

        assert (await trusts(first), await trusts(second)) == (True, False)
        file.write_text(f"# Főtanúsítvány\n{was}{will_be}", encoding="utf-8")
        assert (await trusts(first), await trusts(second)) == (True, True)
        file.write_text(will_be)
        assert (await trusts(first), await trusts(second)) == (False, True)
        for spoil in BROKEN.values():
            file.write_text(spoil(was))
            assert (await trusts(first), await trusts(second), trust.bundle()) == (False, True, will_be)
        file.unlink()
        assert await trusts(second)
    assert caplog.text.count("The last good authorities stay in use") == 2


@pytest.mark.parametrize("corrupt", BROKEN.values(), ids=BROKEN)
def test_a_broken_bundle_stops_the_start(old, corrupt):
    old.ca_file.write_text(corrupt(old.ca_file.read_text()))
    with pytest.raises(Misconfigured, match=r"--ca-file \S+ cannot be used: it is not a whole bundle"):
        Trust(old.ca_file, "--ca-file")


@pytest.mark.real
async def test_a_bus_client_connects_once_its_bundle_has_the_servers_root(old, new):
    with NatsServer(f'tls {{cert_file: "{new.cert_file}", key_file: "{new.key_file}"}}') as server:
        bus = NatsBus(server.url.replace("nats:", "tls:"), name="test", tls=Trust(old.ca_file, "--ca-file"))
        try:
            await eventually(lambda: "CERTIFICATE_VERIFY_FAILED" in complaint_of(bus))
            old.ca_file.write_text(new.ca_file.read_text())
            await eventually(lambda: not complaint_of(bus))
        finally:
            await bus.close()


def complaint_of(bus):
    try:
        bus.check()
    except Unavailable as error:
        return str(error)
    return ""
