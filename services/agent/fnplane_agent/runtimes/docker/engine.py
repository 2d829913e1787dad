"""A client for the API socket of Docker or Podman.

A call raises `Unavailable` if the engine does not respond, and `EngineError` if it responds with an error.
"""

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

from fnplane_agent.instances.secrets import RegistryLogin
from fnplane_agent.logs.reading import MAX_LINE_BYTES, TimestampedRecord
from fnplane_agent.runtimes.docker.spec import ContainerSpec
from fnplane_contracts.errors import Unavailable

_BASE_URL = "http://localhost"
_NO_CONNECTION_STATUS = 900  # The status that aiodocker invents when it cannot connect.
_TIMEOUT_SECONDS = 120  # A busy disk makes an engine very slow.
_PULL_STALL_SECONDS = 1800
_DIGEST_STATUS = "Digest: "


class EngineError(Exception):
    """An error response from the container engine, with the engine's own message."""


class EngineNotFound(EngineError):
    """The container engine has no such container, image or network."""


@dataclass(frozen=True)
class EngineInfo:
    """What Docker or Podman reports about its host: the CPU cores, the memory in bytes, and the CDI devices.

    CDI (the Container Device Interface) is one way to give GPUs to containers.
    """

    cores: int
    memory: int
    cdi_devices: frozenset[str]


class ContainerEngine:
    """A connection to Docker or Podman that hides the differences between the two."""

    def __init__(self, path: Path) -> None:
        self._socket = path
        # Each running container holds one connection open, so the pool must not limit their number.
        self._connector = aiohttp.UnixConnector(str(path), limit=0, force_close=True)
        self._docker = aiodocker.Docker(_BASE_URL, connector=self._connector)
        self._is_podman: bool | None = None
        self._is_rootless: bool | None = None

    async def close(self) -> None:
        await self._docker.close()
        await self._connector.close()

    async def ping(self, seconds: float) -> None:
        """Check that Docker or Podman responds, by asking it to list containers.

        Its own /_ping route is not used, because that still responds when the engine is deadlocked.
        """
        await self.list_containers({"fnplane.nothing": "none"}, seconds)

    async def is_podman(self) -> bool:
        """Return whether the container engine is Podman.

        This asks the engine for its version. Podman answers slowly, because it runs the host's package manager each
        time. The result is therefore cached. The cache is cleared whenever the engine fails to respond to a request.
        """
        if self._is_podman is None:
            async with self._engine_call():
                version = await self._docker.version()
            self._is_podman = any("Podman" in part["Name"] for part in version.get("Components", ()))
        return self._is_podman

    async def is_rootless(self) -> bool:
        """Return whether the container engine runs without root.

        The result is cached. The cache is cleared whenever the engine fails to respond to a request.
        """
        if self._is_rootless is None:
            async with self._engine_call():
                info = await self._docker.system.info()
            self._is_rootless = "name=rootless" in (info.get("SecurityOptions") or ())
        return self._is_rootless

    async def info(self) -> EngineInfo:
        async with self._engine_call():
            info = await self._docker.system.info()
        return EngineInfo(
            cores=info["NCPU"],
            memory=info["MemTotal"],
            cdi_devices=frozenset(device["ID"] for device in info.get("DiscoveredDevices") or ()),
        )

    def shares_network_namespace(self) -> bool:
        """Return whether Docker or Podman runs in the same Linux network namespace as the agent.

        If it does not, as when the agent itself runs in a container, the agent's firewall rules would not apply to the
        engine's containers.
        """
        with socket.socket(socket.AF_UNIX) as probe:
            try:
                probe.setblocking(False)
                probe.connect(str(self._socket))
            except OSError as error:
                raise Unavailable(self._unavailable_message) from error
            (pid,) = struct.unpack_from("i", probe.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        try:
            return Path(f"/proc/{pid}/ns/net").samefile("/proc/self/ns/net")
        except OSError:
            return False

    async def pull(self, image: str, credentials: RegistryLogin | None) -> str | None:
        """Pull an image with the given credentials, or anonymously. Return its digest if the engine reports that.

        Raises `EngineError` if the pull fails or stalls.
        """
        auth = {"username": credentials.user, "password": credentials.password} if credentials else None
        is_podman = await self.is_podman()
        check_first = "@" in image and not is_podman
        digest = None
        async with self._engine_call(None):
            try:
                async with asyncio.timeout(_PULL_STALL_SECONDS) as stall_timeout:
                    if check_first:  # Docker "pulls" a cached digest without checking access with the registry.
                        headers = {"X-Registry-Auth": aiodocker.utils.compose_auth_header(auth or {})}
                        await self._request("GET", f"/distribution/{image}/json", headers=headers)
                    anonymous = is_podman and not auth
                    async for progress in (
                        self._pull_anonymously(image)
                        if anonymous
                        else self._docker.images.pull(image, auth=auth, stream=True)
                    ):
                        stall_timeout.reschedule(asyncio.get_running_loop().time() + _PULL_STALL_SECONDS)
                        if (status := progress.get("status", "")).startswith(_DIGEST_STATUS):
                            digest = status.removeprefix(_DIGEST_STATUS)
            except TimeoutError:
                raise EngineError(f"timeout: no progress in {_PULL_STALL_SECONDS} s") from None
        return digest

    async def _pull_anonymously(self, image: str) -> AsyncGenerator[dict[str, Any], None]:
        """Pull an image on Podman anonymously, and yield each progress message.

        When a pull has no credentials, Podman uses those stored on the host, which a tenant must not use. To prevent
        that, this method sends dummy credentials for a registry that does not exist.
        """
        placeholder = {"none.invalid": {"username": "none", "password": "none"}}
        headers = {"X-Registry-Auth": base64.urlsafe_b64encode(json.dumps(placeholder).encode()).decode()}
        url, query, no_timeout = f"{_BASE_URL}/images/create", {"fromImage": image}, aiohttp.ClientTimeout()
        async with self._docker.session.post(url, params=query, headers=headers, timeout=no_timeout) as response:
            await _raise_for_status(response)
            async for line in response.content:
                progress = json.loads(line)
                if error := progress.get("error"):
                    raise EngineError(error.strip().rstrip("."))
                yield progress

    async def image_id(self, image: str) -> str:
        async with self._engine_call():
            return str((await self._docker.images.inspect(image))["Id"])

    async def digests_of(self, image_id: str) -> list[str]:
        """Return the manifest digests that the engine knows for an image, in any repository.

        Podman knows both a manifest list and the manifest for its own platform. The list then comes first.
        """
        is_podman = await self.is_podman()
        async with self._engine_call():
            image = await self._request("GET", f"{'/v4.0.0/libpod' if is_podman else ''}/images/{image_id}/json")
        digests = [image.get("Digest"), *(name.partition("@")[2] for name in image.get("RepoDigests") or ())]
        return list(dict.fromkeys(filter(None, digests)))

    async def list_networks(self, labels: Mapping[str, str]) -> list[str]:
        async with self._engine_call():
            return [network["Name"] for network in await self._docker.networks.list(filters=_label_filter(labels))]

    async def bridge_interface(self, network: str) -> str:
        """Return the name of the host's bridge interface for a container network.

        Podman creates the interface only when the first container joins the network. The name is returned even before
        then, so the caller must not assume that the interface exists.
        """
        is_podman = await self.is_podman()
        async with self._engine_call():
            if is_podman:
                return str((await self._request("GET", f"/v4.0.0/libpod/networks/{network}/json"))["network_interface"])
            return f"br-{(await self._docker.networks.get(network)).id[:12]}"

    async def create_network(self, name: str, labels: Mapping[str, str]) -> None:
        """Create a bridge network that is isolated from other networks.

        Docker isolates its bridges by default. Podman needs the `isolate` option.
        """
        network = {"Name": name, "Driver": "bridge", "Labels": labels, "Options": {"isolate": "true"}}
        async with self._engine_call():
            await self._docker.networks.create(network | {"CheckDuplicate": True})

    async def remove_network(self, name: str) -> None:
        with suppress(EngineNotFound):
            async with self._engine_call():
                await (await self._docker.networks.get(name)).delete()

    async def list_containers(self, labels: Mapping[str, str], seconds: float = _TIMEOUT_SECONDS) -> list[str]:
        """Return the names of the containers that have these labels, whether or not they are running."""
        async with self._engine_call(seconds):
            containers = await self._docker.containers.list(
                all=True, filters=aiodocker.utils.clean_filters(_label_filter(labels))
            )
        return [container["Names"][0].lstrip("/") for container in containers if container["Names"]]

    async def run(self, spec: ContainerSpec, info: EngineInfo) -> None:
        """Create a container and start it."""
        async with self._engine_call():
            if await self.is_podman():
                await self._request("POST", "/v4.0.0/libpod/containers/create", json=spec.for_podman())
            else:
                await self._docker.containers.create(spec.for_docker(info.cdi_devices), name=spec.name)
            await self._docker.containers.container(spec.name).start()

    async def run_to_completion(self, name: str, config: dict[str, Any], seconds: float) -> None:
        """Run a container until it exits or `seconds` have passed, then remove it."""
        await self.remove(name)
        async with self._engine_call():
            await (await self._docker.containers.create(config, name=name)).start()
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self.wait(name)
        await self.remove(name)

    async def inspect(self, name: str) -> dict[str, Any]:
        async with self._engine_call():
            return await self._docker.containers.container(name).show()

    async def wait(self, name: str) -> None:
        async with self._engine_call(None):
            await self._docker.containers.container(name).wait()

    async def signal(self, name: str, signal: str) -> None:
        async with self._engine_call():
            await self._docker.containers.container(name).kill(signal=signal)

    async def tail_log(self, name: str, lines: int) -> str:
        """Return the last lines of a container's log, from both stdout and stderr.

        A line that was written in several parts is joined first, so that output of the other stream cannot land in the
        middle of it.
        """
        complete, unfinished = deque[bytes](maxlen=lines), dict[int, bytes]()
        query = {"stdout": "1", "stderr": "1"}
        if not await self.is_podman():  # Podman's `tail` can stop short at a line that was written in parts.
            query["tail"] = str(lines)
        async with (
            self._engine_call(),
            aclosing(self._stream_frames("GET", f"/containers/{name}/logs", query)) as frames,
        ):
            async for stream, data in frames:
                unfinished[stream] = (unfinished.get(stream, b"") + data)[-MAX_LINE_BYTES:]
                if data.endswith(b"\n"):
                    complete.append(unfinished.pop(stream))
        return (b"".join(complete) + b"\n".join(unfinished.values())).decode(errors="replace")

    async def read_log(
        self, name: str, since: int, last: int | None, *, follow: bool
    ) -> AsyncGenerator[TimestampedRecord, None]:
        """Yield a container's timestamped log records from the Unix time `since`.

        `last` limits how many existing lines are read. With `follow`, the stream lasts until the container exits.
        """
        query = {"stdout": "1", "stderr": "1", "follow": str(int(follow)), "timestamps": "1"}
        query |= {option: str(value) for option, value in (("since", since), ("tail", last)) if value}
        async with aclosing(self._stream_frames("GET", f"/containers/{name}/logs", query)) as frames:
            async for stream, data in frames:
                yield TimestampedRecord(data, stream)

    def attach(self, name: str) -> AsyncGenerator[tuple[int, bytes], None]:
        """Attach to a container and yield its output from now on, as pairs of stream number and data.

        The stream number is 1 for stdout and 2 for stderr. The caller must consume the output promptly, because
        otherwise the container's own writes block.
        """
        return self._stream_frames("POST", f"/containers/{name}/attach", {"stream": "1", "stdout": "1", "stderr": "1"})

    async def _stream_frames(
        self, method: str, path: str, query: dict[str, str]
    ) -> AsyncGenerator[tuple[int, bytes], None]:
        """Send a request for a container's output, and yield pairs of stream number (stdout or stderr) and data.

        If the engine responds with an error status, nothing is yielded and no `EngineError` is raised.

        The engine sends both streams in one response, as a series of frames. This method parses the frames itself,
        because the parser in the `aiodocker` library cannot be closed before the response ends.
        """
        request = self._docker.session.request(method, _BASE_URL + path, params=query, timeout=aiohttp.ClientTimeout())
        async with self._engine_call(None), request as response:
            with suppress(asyncio.IncompleteReadError):
                while response.ok:
                    header = await response.content.readexactly(8)
                    yield header[0], await response.content.readexactly(int.from_bytes(header[4:]))

    async def remove(self, name: str) -> None:
        """Kill a container, and remove it with the anonymous volumes that its image declares.

        The explicit kill is needed because Podman would otherwise wait for the container to stop by itself.
        """
        with suppress(EngineError):
            await self.signal(name, "SIGKILL")
        with suppress(EngineNotFound):
            async with self._engine_call():
                await self._docker.containers.container(name).delete(force=True, v=True)

    async def _request(self, method: str, path: str, **options: Any) -> Any:
        """Send a request to a route that aiodocker does not support, and return the JSON response."""
        async with self._docker.session.request(method, _BASE_URL + path, **options) as response:
            await _raise_for_status(response)
            return await response.json(content_type=None)

    @property
    def _unavailable_message(self) -> str:
        return f"The container engine at {self._socket} does not answer."

    @asynccontextmanager
    async def _engine_call(self, seconds: float | None = _TIMEOUT_SECONDS) -> AsyncIterator[None]:
        """Apply a timeout to a call, and translate aiodocker's errors into `Unavailable` or `EngineError`."""
        try:
            async with asyncio.timeout(seconds):
                yield
        except aiodocker.DockerError as error:
            if error.status == _NO_CONNECTION_STATUS:
                self._is_podman = self._is_rootless = None
                raise Unavailable(self._unavailable_message) from error
            raise (EngineNotFound if error.status == 404 else EngineError)(error.message.strip().rstrip(".")) from error
        except (aiohttp.ClientError, TimeoutError) as error:
            self._is_podman = self._is_rootless = None
            raise Unavailable(self._unavailable_message) from error


async def _raise_for_status(response: aiohttp.ClientResponse) -> None:
    if not response.ok:
        raise aiodocker.DockerError(response.status, (await response.json())["message"])


def _label_filter(labels: Mapping[str, str]) -> dict[str, list[str]]:
    return {"label": [f"{name}={value}" for name, value in labels.items()]}
