"""Docker or Podman, through its socket. Silence is `Unavailable`, and only an answer can be a refusal."""

import asyncio
import base64
import json
import socket
import struct
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiodocker
import aiohttp

from fnplane_agent.docker.blueprint import Blueprint
from fnplane_agent.logs import LINE_BYTES, Stamped
from fnplane_agent.secrets import RegistryLogin
from fnplane_core.errors import Unavailable

_ORIGIN = "http://localhost"
_NO_CONNECTION = 900  # The client's own status.
_SECONDS = 120  # A busy disk makes an engine very slow.
_SILENT_PULL_SECONDS = 1800


class Refused(Exception):
    """In the engine's words."""


class Missing(Refused):
    pass


@dataclass(frozen=True)
class Facts:
    cores: int
    memory: int
    cdi_devices: frozenset[str]


class Engine:
    def __init__(self, path: Path) -> None:
        self._socket = path
        # Each container holds a connection for as long as it runs, so their number has no limit of its own.
        self._connector = aiohttp.UnixConnector(str(path), limit=0, force_close=True)
        self._docker = aiodocker.Docker(_ORIGIN, connector=self._connector)
        self._is_podman: bool | None = None
        self._is_rootless: bool | None = None

    async def close(self) -> None:
        await self._docker.close()
        await self._connector.close()

    async def ping(self, seconds: float) -> None:
        await self.containers({"fnplane.nothing": "none"}, seconds)  # Unlike /_ping, this needs the engine's locks.

    async def is_podman(self) -> bool:
        """Asks once until the engine next fails to answer, as Podman runs the package manager for each answer."""
        if self._is_podman is None:
            async with self._asking():
                version = await self._docker.version()
            self._is_podman = any("Podman" in part["Name"] for part in version.get("Components", ()))
        return self._is_podman

    async def is_rootless(self) -> bool:
        """Asks as rarely as `is_podman`, for the same reason."""
        if self._is_rootless is None:
            async with self._asking():
                info = await self._docker.system.info()
            self._is_rootless = "name=rootless" in (info.get("SecurityOptions") or ())
        return self._is_rootless

    async def facts(self) -> Facts:
        async with self._asking():
            info = await self._docker.system.info()
        return Facts(
            cores=info["NCPU"],
            memory=info["MemTotal"],
            cdi_devices=frozenset(device["ID"] for device in info.get("DiscoveredDevices") or ()),
        )

    def shares_our_network(self) -> bool:
        """Whether the process at the socket is in this network namespace. It is not if the agent is in a container."""
        with socket.socket(socket.AF_UNIX) as probe:
            try:
                probe.setblocking(False)
                probe.connect(str(self._socket))
            except OSError as error:
                raise Unavailable(self._silence) from error
            (pid,) = struct.unpack_from("i", probe.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        try:
            return Path(f"/proc/{pid}/ns/net").samefile("/proc/self/ns/net")
        except OSError:
            return False

    async def pull(self, image: str, login: RegistryLogin | None) -> None:
        auth = {"username": login.user, "password": login.password} if login else None
        is_podman = await self.is_podman()
        check_first = "@" in image and not is_podman
        async with self._asking(None):
            try:
                async with asyncio.timeout(_SILENT_PULL_SECONDS) as silence:
                    if check_first:  # Docker "pulls" a digest that it has without asking the registry's leave.
                        headers = {"X-Registry-Auth": aiodocker.utils.compose_auth_header(auth or {})}
                        await self._request("GET", f"/distribution/{image}/json", headers=headers)
                    anonymous = is_podman and not auth
                    async for _ in (
                        self._pull_anonymously(image)
                        if anonymous
                        else self._docker.images.pull(image, auth=auth, stream=True)
                    ):
                        silence.reschedule(asyncio.get_running_loop().time() + _SILENT_PULL_SECONDS)
            except TimeoutError:
                raise Refused(f"timeout: no progress in {_SILENT_PULL_SECONDS} s") from None

    async def _pull_anonymously(self, image: str) -> AsyncGenerator[None, None]:
        """Given no logins, Podman would use those of its host. So it is given a list that has none for the registry."""
        logins = {"none.invalid": {"username": "none", "password": "none"}}
        headers = {"X-Registry-Auth": base64.urlsafe_b64encode(json.dumps(logins).encode()).decode()}
        url, query, no_limit = f"{_ORIGIN}/images/create", {"fromImage": image}, aiohttp.ClientTimeout()
        async with self._docker.session.post(url, params=query, headers=headers, timeout=no_limit) as response:
            await _check(response)
            async for line in response.content:
                if error := json.loads(line).get("error"):
                    raise Refused(error.strip().rstrip("."))
                yield

    async def image_id(self, image: str) -> str:
        async with self._asking():
            return str((await self._docker.images.inspect(image))["Id"])

    async def networks(self, labels: Mapping[str, str]) -> list[str]:
        async with self._asking():
            return [network["Name"] for network in await self._docker.networks.list(filters=_having(labels))]

    async def bridge(self, network: str) -> str:
        """The name of its interface on the host, which Podman makes only once a container is on it."""
        is_podman = await self.is_podman()
        async with self._asking():
            if is_podman:
                return str((await self._request("GET", f"/v4.0.0/libpod/networks/{network}/json"))["network_interface"])
            return f"br-{(await self._docker.networks.get(network)).id[:12]}"

    async def create_network(self, name: str, labels: Mapping[str, str]) -> None:
        """Docker keeps its bridges apart by itself, and Podman when asked to."""
        network = {"Name": name, "Driver": "bridge", "Labels": labels, "Options": {"isolate": "true"}}
        async with self._asking():
            await self._docker.networks.create(network | {"CheckDuplicate": True})

    async def remove_network(self, name: str) -> None:
        with suppress(Missing):
            async with self._asking():
                await (await self._docker.networks.get(name)).delete()

    async def containers(self, labels: Mapping[str, str], seconds: float = _SECONDS) -> list[str]:
        """By name, running or not."""
        async with self._asking(seconds):
            found = await self._docker.containers.list(all=True, filters=aiodocker.utils.clean_filters(_having(labels)))
        return [container["Names"][0].lstrip("/") for container in found if container["Names"]]

    async def run(self, blueprint: Blueprint, facts: Facts) -> None:
        async with self._asking():
            if await self.is_podman():
                await self._request("POST", "/v4.0.0/libpod/containers/create", json=blueprint.for_podman())
            else:
                await self._docker.containers.create(blueprint.for_docker(facts.cdi_devices), name=blueprint.name)
            await self._docker.containers.container(blueprint.name).start()

    async def run_briefly(self, name: str, config: dict[str, Any], seconds: float) -> None:
        """Run a container to its end, or for so many seconds, and remove it."""
        await self.remove(name)
        async with self._asking():
            await (await self._docker.containers.create(config, name=name)).start()
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self.wait(name)
        await self.remove(name)

    async def inspect(self, name: str) -> dict[str, Any]:
        async with self._asking():
            return await self._docker.containers.container(name).show()

    async def wait(self, name: str) -> None:
        async with self._asking(None):
            await self._docker.containers.container(name).wait()

    async def signal(self, name: str, signal: str) -> None:
        async with self._asking():
            await self._docker.containers.container(name).kill(signal=signal)

    async def log(self, name: str, lines: int) -> str:
        """The end of the log. Each stream's fragments are joined before the two are merged."""
        whole, unfinished = deque[bytes](maxlen=lines), dict[int, bytes]()
        query = {"stdout": "1", "stderr": "1"}
        if not await self.is_podman():  # Its tail can stop short at a line that was written in parts.
            query["tail"] = str(lines)
        async with self._asking(), aclosing(self._frames("GET", f"/containers/{name}/logs", query)) as frames:
            async for stream, data in frames:
                unfinished[stream] = (unfinished.get(stream, b"") + data)[-LINE_BYTES:]
                if data.endswith(b"\n"):
                    whole.append(unfinished.pop(stream))
        return (b"".join(whole) + b"\n".join(unfinished.values())).decode(errors="replace")

    async def read_log(self, name: str, since: int, last: int | None, *, follow: bool) -> AsyncGenerator[Stamped, None]:
        """Each line from that second on, with its time. Following ends with the container."""
        query = {"stdout": "1", "stderr": "1", "follow": str(int(follow)), "timestamps": "1"}
        query |= {option: str(value) for option, value in (("since", since), ("tail", last)) if value}
        async with aclosing(self._frames("GET", f"/containers/{name}/logs", query)) as frames:
            async for stream, data in frames:
                yield Stamped(data, stream)

    def attach(self, name: str) -> AsyncGenerator[tuple[int, bytes], None]:
        """What a container writes from now on, by stream. The container waits for a reader that falls behind."""
        return self._frames("POST", f"/containers/{name}/attach", {"stream": "1", "stdout": "1", "stderr": "1"})

    async def _frames(self, method: str, path: str, query: dict[str, str]) -> AsyncGenerator[tuple[int, bytes], None]:
        """Not the client's own stream, which cannot be closed part of the way through."""
        request = self._docker.session.request(method, _ORIGIN + path, params=query, timeout=aiohttp.ClientTimeout())
        async with self._asking(None), request as response:
            with suppress(asyncio.IncompleteReadError):
                while response.ok:
                    head = await response.content.readexactly(8)
                    yield head[0], await response.content.readexactly(int.from_bytes(head[4:]))

    async def remove(self, name: str) -> None:
        """With the anonymous volumes that its image declares. Podman would first wait for it to stop by itself."""
        with suppress(Refused):
            await self.signal(name, "SIGKILL")
        with suppress(Missing):
            async with self._asking():
                await self._docker.containers.container(name).delete(force=True, v=True)

    async def _request(self, method: str, path: str, **options: Any) -> Any:
        """For the routes that the client lacks."""
        async with self._docker.session.request(method, _ORIGIN + path, **options) as response:
            await _check(response)
            return await response.json(content_type=None)

    @property
    def _silence(self) -> str:
        return f"The container engine at {self._socket} does not answer."

    @asynccontextmanager
    async def _asking(self, seconds: float | None = _SECONDS) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(seconds):
                yield
        except aiodocker.DockerError as error:
            if error.status == _NO_CONNECTION:
                self._is_podman = self._is_rootless = None
                raise Unavailable(self._silence) from error
            raise (Missing if error.status == 404 else Refused)(error.message.strip().rstrip(".")) from error
        except (aiohttp.ClientError, TimeoutError) as error:
            self._is_podman = self._is_rootless = None
            raise Unavailable(self._silence) from error


async def _check(response: aiohttp.ClientResponse) -> None:
    if not response.ok:
        raise aiodocker.DockerError(response.status, (await response.json())["message"])


def _having(labels: Mapping[str, str]) -> dict[str, list[str]]:
    return {"label": [f"{name}={value}" for name, value in labels.items()]}
