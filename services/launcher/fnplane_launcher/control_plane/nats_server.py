"""The authentication configuration for NATS, and the NATS server that `fnplane up --bus spawn` runs."""

import asyncio
import json
import secrets
import shutil
import signal
import ssl
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from fnplane_contracts.errors import Misconfigured, Unavailable
from fnplane_core.bus import MAX_PAYLOAD, auth_callout
from fnplane_core.bus.nats import NatsBus
from fnplane_core.files import write_atomically
from fnplane_core.loops import background, repeat
from fnplane_core.processes import is_running
from fnplane_core.server.listeners import bind
from fnplane_core.server.tls import ReloadingCertificate

_PROGRAM = "nats-server"
_START_SECONDS = 30


def nats_auth_config(passwords: Mapping[str, str], *, callout_user: str, seed: str) -> dict[str, Any]:
    """Return the NATS configuration in which fnplane's services log in with `passwords`.

    Any other connection, such as an agent's, is checked by an auth callout: NATS publishes the login request, and a
    service approves or rejects it. Only the user `callout_user` may subscribe to those requests.
    """
    deny_callouts = {"permissions": {"subscribe": {"deny": [auth_callout.CALLOUT_SUBJECT]}}}
    users = [
        {"user": user, "password": password, **({} if user == callout_user else deny_callouts)}
        for user, password in passwords.items()
    ]
    callout = {
        "issuer": auth_callout.CalloutSigner(seed).public_key,
        "account": auth_callout.ACCOUNT,
        "auth_users": list(passwords),
    }
    return {
        "max_payload": MAX_PAYLOAD,
        # Ping often, or calls would be lost for minutes in the subscriptions of a worker that vanished.
        "ping_interval": "5s",
        "accounts": {auth_callout.ACCOUNT: {"users": users}},
        "authorization": {"timeout": 2, "auth_callout": callout},
    }


def _connect(url: str, password: str) -> NatsBus:
    # Skip verification: the server is a local child process, and its certificate is for its public name.
    unverified = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    unverified.check_hostname, unverified.verify_mode = False, ssl.CERT_NONE
    tls = unverified if url.startswith("tls:") else None
    return NatsBus(url, name="fnplane-up", user="up", password=password, tls=tls)


class SpawnedNats:
    """A NATS server that runs as a child process of `fnplane up`.

    The server keeps no data between runs. It can therefore get a new password at each start. For the same reason, it is
    safe to kill a server that an earlier `fnplane up` left running.
    """

    def __init__(self, data_dir: Path, host: str, port: int, certificate: ReloadingCertificate | None) -> None:
        self.seed = auth_callout.new_seed()
        self._config = data_dir.resolve() / "nats.conf"
        self._log = data_dir / "nats.log"
        self._host = host
        self._port = port
        self._certificate = certificate
        self._password = secrets.token_urlsafe(32)
        self._process: asyncio.subprocess.Process | None = None

    def url_at(self, host: str) -> str:
        return f"{'tls' if self._certificate else 'nats'}://{host}:{self._port}"

    @asynccontextmanager
    async def running(self) -> AsyncIterator[NatsBus]:
        """Run the server, restarting it if it exits, and yield a bus that is connected to it."""
        if shutil.which(_PROGRAM) is None:
            raise Misconfigured(f"--bus spawn needs {_PROGRAM}, 2.10 or later, on the PATH.")
        await self._kill_existing()
        with bind(self._host, self._port, "--bus-port") as probe:
            self._port = probe.getsockname()[1]
        self._write_config()
        async with AsyncExitStack() as stack:
            stack.push_async_callback(self._kill_existing)
            await stack.enter_async_context(background(repeat("The NATS server", self._run_process, every=0)))
            await self._wait_until_ready()
            bus = self.connector()()
            stack.push_async_callback(bus.close)
            yield bus

    async def _wait_until_ready(self) -> None:
        for _ in range(_START_SECONDS * 50):
            await asyncio.sleep(0.02)
            if self._process and self._process.returncode is not None:
                break
            if self._process and b"Server is ready" in self._log.read_bytes():
                return
        last_line = self._log.read_text(errors="replace").strip().rpartition("\n")[2]
        raise Misconfigured(f"{_PROGRAM} did not start, and must be 2.10 or later. It said: {last_line}")

    def _write_config(self) -> None:
        config = nats_auth_config({"up": self._password}, callout_user="up", seed=self.seed)
        config |= {"host": self._host, "port": self._port}
        if certificate := self._certificate:
            config["tls"] = {"cert_file": str(certificate.cert_file), "key_file": str(certificate.key_file)}
            certificate.on_reload.append(self._reload)
        write_atomically(self._config, json.dumps(config, indent=2, ensure_ascii=False))

    def connector(self) -> Callable[[], NatsBus]:
        """Return a function that connects to the running server. It can be pickled, for a child process."""
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self._host, self._host)
        return partial(_connect, self.url_at(f"[{host}]" if ":" in host else host), self._password)

    async def _run_process(self) -> None:
        with self._log.open("wb") as output:
            # Use a separate session, so that Ctrl-C does not stop the server while calls are still draining.
            self._process = await asyncio.create_subprocess_exec(
                _PROGRAM, "--config", self._config, stdout=output, stderr=output, start_new_session=True
            )
        raise Unavailable(f"{_PROGRAM} exited with code {await self._process.wait()}; see {self._log}.")

    def _reload(self) -> None:
        if self._process and self._process.returncode is None:
            self._process.send_signal(signal.SIGHUP)

    async def _kill_existing(self) -> None:
        """Kill any process that uses this server's configuration file, and wait for it to exit."""
        for process in await asyncio.to_thread(lambda: list(psutil.process_iter(["cmdline"]))):
            if (process.info["cmdline"] or [])[-2:] == ["--config", str(self._config)]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
                while is_running(process.pid):  # noqa: ASYNC110  # (The process may not be our child, so we must poll.)
                    await asyncio.sleep(0.01)
