"""Downloads one file. A partial download is kept, so that a retry or a later agent can resume it."""

import base64
import hashlib
import re
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from pathlib import Path

import httpx

from fnplane_agent.models.files import CHUNK, in_thread, require_room, stepwise
from fnplane_agent.models.remote import Digest, Remote, RemoteFile, retrying
from fnplane_core.errors import Invalid, Unavailable

_BASE64_SHA256 = "([A-Za-z0-9+/]{43}=)"


def too_large(limit: int) -> Invalid:
    return Invalid(f"It is larger than the cluster's limit of {limit} bytes.")


@dataclass(frozen=True)
class Transfer:
    """The resumable download of one file into `directory`, verified against its size and digests."""

    remote: Remote
    file: RemoteFile
    directory: Path
    limit: int

    @property
    def done(self) -> Path:
        """The path of the file once it is downloaded and verified. Each version of the file has a different path."""
        file = self.file
        return (
            self.directory / hashlib.sha256(f"{file.name} {file.size} {file.digest} {file.etag}".encode()).hexdigest()
        )

    @property
    def received(self) -> int:
        """The number of bytes of the file that are on disk."""
        return next((path.stat().st_size for path in (self.done, self._part) if path.exists()), 0)

    async def run(self) -> None:
        if self.done.exists():
            return
        try:
            size, digests = await retrying(self._receive, lambda: self.received)
            await stepwise(self._check(size, digests))
        except Invalid:
            self._part.unlink(missing_ok=True)
            raise
        self._part.rename(self.done)

    @property
    def _part(self) -> Path:
        return self.done.with_suffix(".part")

    @property
    def _validator(self) -> Path:
        """The file with the ETag or Last-Modified value of the partial download, for the If-Range header."""
        return self.done.with_suffix(".version")

    async def _receive(self) -> tuple[int | None, list[Digest]]:
        """Download the rest of the file, and return the size and the digests that the whole file should have."""
        validator = self._validator.read_text() if self._validator.exists() else ""
        # Request the last byte again, so that the range is valid even if the partial file is already complete.
        offset = max(0, self.received - 1) if validator or self.file.digest else 0
        headers = {"x-amz-checksum-mode": "ENABLED"} if self.remote.source.scheme == "s3" else {}
        headers |= {"if-match": self.file.etag} if self.file.etag else {}
        headers |= {"range": f"bytes={offset}-"} if offset else {}
        headers |= {"if-range": validator} if offset and validator else {}
        async with self.remote.open(self.file.url, headers) as response:
            if response.status_code in (206, 416):
                ranged = re.fullmatch(rf"bytes {offset}-\d+/(\d{{1,18}})", response.headers.get("content-range", ""))
                # S3 ignores If-Range, so compare the validator here.
                if ranged is None or (offset and validator not in ("", _validator_of(response))):
                    self._part.unlink(missing_ok=True)
                    raise Unavailable(f"The server did not send the rest of {self.file.name}.")
                size: int | None = int(ranged[1])
            else:
                offset, length = 0, response.headers.get("content-length")
                size = int(length) if length else None
                self._part.unlink(missing_ok=True)
                self._validator.write_text(_validator_of(response))
            await self._write(response, offset, size)
            return size, [*filter(None, [self.file.digest]), *self._announced(response.headers)]

    async def _write(self, response: httpx.Response, offset: int, size: int | None) -> None:
        if (size or 0) > self.limit:
            raise too_large(self.limit)
        require_room(self.directory, (size or 0) - offset)
        with self._part.open("ab") as part:
            part.truncate(offset)
            async for chunk in response.aiter_raw():
                offset += len(chunk)
                if self.file.size is not None and offset > self.file.size:
                    raise Invalid(f"{self.file.name} is longer than the {self.file.size} bytes that were listed.")
                if offset > self.limit:
                    raise too_large(self.limit)
                if offset % CHUNK < len(chunk):  # Check again at intervals, as other downloads fill the same disk.
                    await in_thread(require_room, self.directory, len(chunk))
                await in_thread(part.write, chunk)
        if offset < (size or 0):
            raise Unavailable(f"The server sent only a part of {self.file.name}.")

    def _announced(self, headers: httpx.Headers) -> Iterator[Digest]:
        for found in (
            re.search(f"sha-256=:{_BASE64_SHA256}:", headers.get("repr-digest", "")),
            re.fullmatch(_BASE64_SHA256, headers.get("x-amz-checksum-sha256", "")),
        ):
            if found:
                yield Digest("sha256", base64.b64decode(found[1]).hex())
        # S3's ETag is an MD5 hash unless the object was uploaded in parts, or is encrypted with a KMS key.
        is_plain = self.remote.source.scheme == "s3" and "kms" not in headers.get("x-amz-server-side-encryption", "")
        if is_plain and (found := re.fullmatch('"([0-9a-f]{32})"', headers.get("etag", ""))):
            yield Digest("md5", found[1])

    def _check(self, announced_size: int | None, digests: list[Digest]) -> Generator[bool, None, None]:
        size = self._part.stat().st_size
        for expected in {self.file.size, announced_size} - {None, size}:
            raise Invalid(f"{self.file.name} has {size} bytes, and should have {expected}.")
        hashes = {
            it: hashlib.sha1(b"blob %d\0" % size) if it.algorithm == "git" else hashlib.new(it.algorithm)
            for it in digests
        }
        with self._part.open("rb") as part:
            while hashes and (chunk := part.read(CHUNK)):
                for each in hashes.values():
                    each.update(chunk)
                yield True
        for digest, found in hashes.items():
            if found.hexdigest() != digest.value:
                raise Invalid(
                    f"The {digest.algorithm} digest of {self.file.name} is {found.hexdigest()}, not {digest.value}."
                )


def _validator_of(response: httpx.Response) -> str:
    """Return the response's strong ETag, or else its Last-Modified value, or else an empty string."""
    etag: str = response.headers.get("etag", "W/")
    return response.headers.get("last-modified", "") if etag.startswith("W/") else etag
