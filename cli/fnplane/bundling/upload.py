"""Uploads the parts of a bundle that the control plane lacks."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TypeVar

from fnplane import client
from fnplane.bundling.folder import Folder
from fnplane_contracts.bundles import LOCK_FILE, BundleFile, Manifest, sha256_of

T = TypeVar("T")

_REQUESTS_AT_ONCE, _LARGE_CHUNKS_AT_ONCE, _LARGE_BYTES = 6, 2, 2**20
_MAX_OUTAGE_SECONDS = 60
_ATTEMPTS = 3

ShowTransfer = Callable[[int], AbstractContextManager[Callable[[int], None]]]
"""A function that shows a progress bar for a total number of bytes, and yields a function that advances it."""


@dataclass(frozen=True)
class LocalBundle:
    """A folder as it was when it was hashed, with the lock file that pins its packages, if any."""

    folder: Folder
    contents: Manifest
    lock: bytes | None

    @cached_property
    def manifest(self) -> Manifest:
        if self.lock is None:
            return self.contents
        lock_file = BundleFile(path=LOCK_FILE, size=len(self.lock), chunks=[sha256_of(self.lock)])
        return self.contents.changed(files=[*self.contents.files, lock_file])

    @cached_property
    def encoded_manifest(self) -> bytes:
        return self.manifest.encode()

    @property
    def digest(self) -> str:
        return sha256_of(self.encoded_manifest)

    def upload(self, api: client.Client, show_transfer: ShowTransfer) -> int:
        """Upload the chunks that the account lacks, complete the bundle, and return the number of bytes in them.

        If this is interrupted, the chunks that have arrived are kept, so a later call sends only the rest.
        """
        stop, sent = threading.Event(), 0
        for _ in range(_ATTEMPTS):
            try:
                if missing := api.begin_upload(self.digest, self.encoded_manifest):
                    sent += self._upload_chunks(api, missing, show_transfer)
                    missing = _through_outages(partial(api.finish_upload, self.digest), stop)
                if not missing:
                    return sent
            except client.NotFound as error:  # Someone may have pruned the unfinished upload.
                cause = str(error)
            else:
                cause = "The control plane does not keep what it is sent."
        raise client.Error(f"The folder cannot be uploaded. {cause}")

    def _upload_chunks(self, api: client.Client, missing: list[str], show_transfer: ShowTransfer) -> int:
        sources = {chunk: (file, index) for file in self.manifest.files for index, chunk in enumerate(file.chunks)}
        sizes, stop = self.manifest.chunk_sizes(), threading.Event()
        memory = threading.Semaphore(_LARGE_CHUNKS_AT_ONCE)

        def send(chunk: str) -> int:
            with memory if sizes[chunk] > _LARGE_BYTES else nullcontext():
                if not stop.is_set():
                    _through_outages(partial(api.upload_chunk, self.digest, chunk, self._read(*sources[chunk])), stop)
            return sizes[chunk]

        total, pool = sum(sizes[chunk] for chunk in missing), ThreadPoolExecutor(_REQUESTS_AT_ONCE)
        try:
            with show_transfer(total) as advance:
                for finished in as_completed([pool.submit(send, chunk) for chunk in missing]):
                    advance(finished.result())
        finally:
            stop.set()
            pool.shutdown(cancel_futures=True)
        return total

    def _read(self, file: BundleFile, index: int) -> bytes:
        return self.lock if self.lock and file.path == LOCK_FILE else self.folder.read_chunk(file, index)


def _through_outages(request: Callable[[], T], stop: threading.Event) -> T:
    """Repeat a request until it succeeds, the control plane has been unavailable for a minute, or `stop` is set."""
    pause, deadline = 0.2, None
    while True:
        try:
            return request()
        except (client.Unavailable, client.Unreachable, client.TimedOut):
            deadline = deadline or time.monotonic() + _MAX_OUTAGE_SECONDS
            if time.monotonic() > deadline or stop.wait(pause := min(5, pause * 2)):
                raise
