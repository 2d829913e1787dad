"""Describes the function instance that a worker serves, and limits the time for connecting to it."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from fnplane_relay.protocol import tracing
from fnplane_relay.protocol.frames import MAX_INLINE_BYTES
from fnplane_relay.worker.assets import ASSETS_DIR_NAME, AssetDirs
from fnplane_relay.worker.hosts import HostChooser
from fnplane_relay.worker.outputs import OutputDirs

_CONNECT_TIMEOUT_SECONDS = 5


@dataclass(frozen=True)
class Upstream:
    """The function instance that a worker forwards calls to."""

    version_id: str
    instance_id: str
    host: str
    port: int
    max_concurrency: int
    headers: Mapping[str, str]
    """The headers that identify the function and where it runs. Calls in a sticky session do not get them."""
    output_dir: Path
    """The directory for calls' output files. Each call gets a subdirectory, unless it is in a sticky session.

    Calls' input files (assets) go in a sibling directory named `inputAssets`. A function in a container may see the two
    directories at other paths, but they are siblings there too.
    """
    max_result_bytes: int = 256 * 1024 * 1024
    output_dir_in_function: str | None = None
    """The path at which the function sees the directory for calls' output files, as from inside a container.

    It is None if the function sees that directory at the same path as the worker does (`output_dir`).
    """
    is_own_process: bool = False
    """Whether the function runs outside any container, as the same user as the worker."""
    sampler: tracing.OwnerSpanSampler | None = None
    """The object that chooses which calls to trace for the function's owner. None if the owner wants no traces."""

    def path_in_function(self, directory: str) -> str:
        """Translate the path of a call's output directory to the path at which the function sees it."""
        return (
            f"{self.output_dir_in_function}/{directory.rpartition('/')[2]}"
            if self.output_dir_in_function
            else directory
        )

    @cached_property
    def outputs(self) -> OutputDirs:
        return OutputDirs(self.output_dir, self.instance_id if self.is_own_process else None)

    @cached_property
    def assets(self) -> AssetDirs:
        return AssetDirs(
            self.output_dir.with_name(ASSETS_DIR_NAME),
            Path(self.output_dir_in_function or self.output_dir).with_name(ASSETS_DIR_NAME),
        )

    @cached_property
    def hosts(self) -> HostChooser:
        return HostChooser(self.host, self.port)

    @cached_property
    def header_lines(self) -> bytes:
        """The fixed headers of a call outside a sticky session, in HTTP/1.1 format."""
        headers = {"nvcf-max-response-size-bytes": MAX_INLINE_BYTES, **self.headers}
        return "".join(f"{name}: {value}\r\n" for name, value in headers.items()).encode()


class UpstreamUnreachable(Exception):
    """Raised when the worker cannot connect to the function, so the call did not reach it."""


@asynccontextmanager
async def connecting_upstream() -> AsyncIterator[None]:
    """Limit the time for connecting to the function, and turn a failure or timeout into `UpstreamUnreachable`."""
    try:
        async with asyncio.timeout(_CONNECT_TIMEOUT_SECONDS):
            yield
    except OSError as error:
        raise UpstreamUnreachable from error
