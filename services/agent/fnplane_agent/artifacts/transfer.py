"""Downloads one file. A partial download is kept, so that a retry or a later agent can resume it."""

import base64
import hashlib
import re
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from pathlib import Path

import httpx2 as httpx

from fnplane_agent.artifacts.files import CHUNK_BYTES, require_disk_space, run_in_thread, run_steps
from fnplane_agent.artifacts.remote import Digest, RemoteFile, SourceClient, retry_while_progressing
from fnplane_contracts.errors import Invalid, Unavailable

_BASE64_SHA256 = "([A-Za-z0-9+/]{43}=)"


def too_large_error(limit: int) -> Invalid:
    return Invalid(f"It is larger than the cluster's limit of {limit} bytes.")


@dataclass(frozen=True)
class FileTransfer:
    """The resumable download of one file into `directory`, verified against its size and digests."""

    remote: SourceClient
    file: RemoteFile
    directory: Path
    limit: int

    @property
    def final_path(self) -> Path:
        """The local path at which the file is stored once it has been downloaded and verified.

        The path is derived from the remote file's name, and from whichever of its size, checksum and ETag are known
        before the download. If one of those changes, the file gets a new path, and an older download is not mistaken
        for it.
        """
        file = self.file
        return (
            self.directory / hashlib.sha256(f"{file.name} {file.size} {file.digest} {file.etag}".encode()).hexdigest()
        )

    @property
    def received(self) -> int:
        """The number of bytes of the file that are on disk."""
        return next((path.stat().st_size for path in (self.final_path, self._part_path) if path.exists()), 0)

    async def run(self) -> None:
        """Download and verify the file, unless that was done before. A file that fails verification is deleted."""
        if self.final_path.exists():
            return
        try:
            size, digests = await retry_while_progressing(self._receive, lambda: self.received)
            await run_steps(self._verify(size, digests))
        except Invalid:
            self._part_path.unlink(missing_ok=True)
            raise
        self._part_path.rename(self.final_path)

    @property
    def _part_path(self) -> Path:
        return self.final_path.with_suffix(".part")

    @property
    def _validator_path(self) -> Path:
        """The path of a small file that holds the ETag or Last-Modified value of the partial download.

        A resumed download sends that value in the If-Range header, to detect that the remote file has changed.
        """
        return self.final_path.with_suffix(".version")

    async def _receive(self) -> tuple[int | None, list[Digest]]:
        """Download the rest of the file, or the whole file again if the partial download cannot be resumed.

        Return the size and the checksums that the whole file should have, so that the caller can verify the download.
        The size is None if the server gives none.
        """
        validator = self._validator_path.read_text() if self._validator_path.exists() else ""
        # Request the last byte again, so that the range is valid even if the partial file is already complete.
        offset = max(0, self.received - 1) if validator or self.file.digest else 0
        headers = {"x-amz-checksum-mode": "ENABLED"} if self.remote.source.scheme == "s3" else {}
        headers |= {"if-match": self.file.etag} if self.file.etag else {}
        headers |= {"range": f"bytes={offset}-"} if offset else {}
        headers |= {"if-range": validator} if offset and validator else {}
        async with self.remote.open(self.file.url, headers) as response:
            if response.status_code in (206, 416):
                content_range = re.fullmatch(
                    rf"bytes {offset}-\d+/(\d{{1,18}})", response.headers.get("content-range", "")
                )
                # S3 ignores If-Range, so compare the validator here.
                if content_range is None or (offset and validator not in ("", _validator_of(response))):
                    self._part_path.unlink(missing_ok=True)
                    raise Unavailable(f"The server did not send the rest of {self.file.name}.")
                size: int | None = int(content_range[1])
            else:
                offset, length = 0, response.headers.get("content-length")
                size = int(length) if length else None
                self._part_path.unlink(missing_ok=True)
                self._validator_path.write_text(_validator_of(response))
            await self._write(response, offset, size)
            return size, [*filter(None, [self.file.digest]), *self._digests_from_headers(response.headers)]

    async def _write(self, response: httpx.Response, offset: int, size: int | None) -> None:
        if (size or 0) > self.limit:
            raise too_large_error(self.limit)
        require_disk_space(self.directory, (size or 0) - offset)
        with self._part_path.open("ab") as part:
            part.truncate(offset)
            async for chunk in response.aiter_raw():
                offset += len(chunk)
                if self.file.size is not None and offset > self.file.size:
                    raise Invalid(f"{self.file.name} is longer than the {self.file.size} bytes that were listed.")
                if offset > self.limit:
                    raise too_large_error(self.limit)
                # Check again at intervals, as other downloads fill the same disk.
                if offset % CHUNK_BYTES < len(chunk):
                    await run_in_thread(require_disk_space, self.directory, len(chunk))
                await run_in_thread(part.write, chunk)
        if offset < (size or 0):
            raise Unavailable(f"The server sent only a part of {self.file.name}.")

    def _digests_from_headers(self, headers: httpx.Headers) -> Iterator[Digest]:
        for match in (
            re.search(f"sha-256=:{_BASE64_SHA256}:", headers.get("repr-digest", "")),
            re.fullmatch(_BASE64_SHA256, headers.get("x-amz-checksum-sha256", "")),
        ):
            if match:
                yield Digest("sha256", base64.b64decode(match[1]).hex())
        # S3's ETag is an MD5 hash unless the object was uploaded in parts, or is encrypted with a KMS key.
        etag_is_md5 = self.remote.source.scheme == "s3" and "kms" not in headers.get("x-amz-server-side-encryption", "")
        if etag_is_md5 and (match := re.fullmatch('"([0-9a-f]{32})"', headers.get("etag", ""))):
            yield Digest("md5", match[1])

    def _verify(self, announced_size: int | None, digests: list[Digest]) -> Generator[bool, None, None]:
        size = self._part_path.stat().st_size
        for expected in {self.file.size, announced_size} - {None, size}:
            raise Invalid(f"{self.file.name} has {size} bytes, and should have {expected}.")
        hashes = {
            digest: hashlib.sha1(b"blob %d\0" % size) if digest.algorithm == "git" else hashlib.new(digest.algorithm)
            for digest in digests
        }
        with self._part_path.open("rb") as part:
            while hashes and (chunk := part.read(CHUNK_BYTES)):
                for hasher in hashes.values():
                    hasher.update(chunk)
                yield True
        for digest, hasher in hashes.items():
            if hasher.hexdigest() != digest.value:
                raise Invalid(
                    f"The {digest.algorithm} digest of {self.file.name} is {hasher.hexdigest()}, not {digest.value}."
                )


def _validator_of(response: httpx.Response) -> str:
    """Return the response's strong ETag, or else its Last-Modified value, or else an empty string."""
    etag: str = response.headers.get("etag", "W/")
    return response.headers.get("last-modified", "") if etag.startswith("W/") else etag
