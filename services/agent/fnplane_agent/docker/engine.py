"""Docker or Podman, through its socket. Silence is `Unavailable`, and only an answer can be a refusal."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiodocker
import aiohttp

from fnplane_agent.docker.blueprint import Blueprint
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
    is_podman: bool
    cores: int
    memory: int
    cdi_devices: frozenset[str]


class Engine:
    def __init__(self, socket: Path) -> None:
        self._socket = socket
        # Each container holds a connection for as long as it runs, so their number has no limit of its own.
        self._connector = aiohttp.UnixConnector(str(socket), limit=0, force_close=True)
        self._docker = aiodocker.Docker(_ORIGIN, connector=self._connector)

    async def close(self) -> None:
        await self._docker.close()
        await self._connector.close()

    async def ping(self, seconds: float) -> None:
        await self.containers({"fnplane.nothing": "none"}, seconds)  # Unlike /_ping, this needs the engine's locks.

    async def facts(self) -> Facts:
        async with self._asking():
            version, info = await self._docker.version(), await self._docker.system.info()
        return Facts(
            is_podman=any("Podman" in part["Name"] for part in version.get("Components", ())),
            cores=info["NCPU"],
            memory=info["MemTotal"],
            cdi_devices=frozenset(device["ID"] for device in info.get("DiscoveredDevices") or ()),
        )

    async def pull(self, image: str, login: RegistryLogin | None) -> None:
        auth = {"username": login.user, "password": login.password} if login else None
        check_first = "@" in image and not (await self.facts()).is_podman
        async with self._asking(None):
            try:
                async with asyncio.timeout(_SILENT_PULL_SECONDS) as silence:
                    if check_first:  # Docker "pulls" a digest that it has without asking the registry's leave.
                        headers = {"X-Registry-Auth": aiodocker.utils.compose_auth_header(auth or {})}
                        await self._request("GET", f"/distribution/{image}/json", headers=headers)
                    async for _ in self._docker.images.pull(image, auth=auth, stream=True):
                        silence.reschedule(asyncio.get_running_loop().time() + _SILENT_PULL_SECONDS)
            except TimeoutError:
                raise Refused(f"timeout: no progress in {_SILENT_PULL_SECONDS} s") from None

    async def image_id(self, image: str) -> str:
        async with self._asking():
            return str((await self._docker.images.inspect(image))["Id"])

    async def networks(self, labels: Mapping[str, str]) -> list[str]:
        async with self._asking():
            return [network["Name"] for network in await self._docker.networks.list(filters=_having(labels))]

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
            if facts.is_podman:
                await self._request("POST", "/v4.0.0/libpod/containers/create", json=blueprint.for_podman())
            else:
                await self._docker.containers.create(blueprint.for_docker(facts.cdi_devices), name=blueprint.name)
            await self._docker.containers.container(blueprint.name).start()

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
        async with self._asking():
            return "".join(await self._docker.containers.container(name).log(stdout=True, stderr=True, tail=lines))

    async def read_log(self, name: str, since: int, last: int | None, *, follow: bool) -> AsyncGenerator[str, None]:
        """Each line from that second on, with its time. Following ends with the container."""
        query = {"stdout": "1", "stderr": "1", "follow": str(int(follow)), "timestamps": "1"}
        query |= {option: str(value) for option, value in (("since", since), ("tail", last)) if value}
        url, no_limit = f"{_ORIGIN}/containers/{name}/logs", aiohttp.ClientTimeout()
        # Not the client's own stream, which cannot be closed part of the way through.
        async with self._asking(None), self._docker.session.get(url, params=query, timeout=no_limit) as response:
            with suppress(asyncio.IncompleteReadError):
                while response.ok:
                    size = int.from_bytes((await response.content.readexactly(8))[4:])
                    yield (await response.content.readexactly(size)).decode(errors="replace")

    async def remove(self, name: str) -> None:
        """With the anonymous volumes that its image declares. Podman would first wait for it to stop by itself."""
        with suppress(Refused):
            await self.signal(name, "SIGKILL")
        with suppress(Missing):
            async with self._asking():
                await self._docker.containers.container(name).delete(force=True, v=True)

    async def _request(self, method: str, path: str, **options: Any) -> None:
        """For the routes that the client lacks."""
        async with self._docker.session.request(method, _ORIGIN + path, **options) as response:
            if not response.ok:
                raise aiodocker.DockerError(response.status, (await response.json())["message"])

    @asynccontextmanager
    async def _asking(self, seconds: float | None = _SECONDS) -> AsyncIterator[None]:
        silent = f"The container engine at {self._socket} does not answer."
        try:
            async with asyncio.timeout(seconds):
                yield
        except aiodocker.DockerError as error:
            if error.status == _NO_CONNECTION:
                raise Unavailable(silent) from error
            raise (Missing if error.status == 404 else Refused)(error.message.strip().rstrip(".")) from error
        except (aiohttp.ClientError, TimeoutError) as error:
            raise Unavailable(silent) from error


def _having(labels: Mapping[str, str]) -> dict[str, list[str]]:
    return {"label": [f"{name}={value}" for name, value in labels.items()]}
