"""Buffers a function's complete response for the `pexec` route, whose caller may poll for it later."""

import asyncio
import json
import os
import shutil
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from tempfile import SpooledTemporaryFile

from fnplane_core.server.problem_details import problem_body
from fnplane_relay.protocol.frames import CHUNK_BYTES, MAX_INLINE_BYTES, Headers, Outcome
from fnplane_relay.protocol.http1_client import ConnectionBroken, HttpConnection
from fnplane_relay.worker.outputs import DISK_FULL, open_output, output_files

_MAX_QUOTED_BYTES = 64 * 1024
_DISK_FULL_DETAIL = "The call ran, but its instance cannot hold a result of this size: {}."


class BufferedResult:
    """A function's complete response. A body larger than `MAX_INLINE_BYTES` is spooled to disk."""

    def __init__(self) -> None:
        self.status = 0
        self.headers: Headers = []
        self.outcome = Outcome.RESPONSE
        self._body = SpooledTemporaryFile(MAX_INLINE_BYTES)  # noqa: SIM115  # `close` closes the file.

    def close(self) -> None:
        with suppress(OSError):  # Closing retries any write that failed on a full disk.
            self._body.close()

    @property
    def size(self) -> int:
        return self._body.seek(0, os.SEEK_END)

    def chunks(self) -> Iterator[tuple[bytes, bool]]:
        """Yield each chunk of the result's body, and whether it is the last. The body can be read repeatedly."""
        size = self.size
        for start in range(0, size or 1, CHUNK_BYTES):
            self._body.seek(start)
            yield self._body.read(CHUNK_BYTES), start + CHUNK_BYTES >= size

    async def collect(self, connection: HttpConnection, request_id: str, output_dir: str, limit: int) -> None:
        """Read the function's response and its output files into this result.

        If there are output files, or the body is larger than `MAX_INLINE_BYTES`, the result is a zip archive of the
        body and the files. If their total size exceeds `limit` bytes, the result is a 502 error. If the function's
        status is 400 or higher, the status is kept, but the body is replaced with a problem details document that
        quotes it.

        A failure is recorded as an error result instead of being raised, because the caller may poll for it later.
        """
        try:
            await connection.read_headers()
            end = False
            while not end and self._body.tell() <= limit:
                body, end = await connection.read()
                self._body.write(body)
            self._body.flush()
        except ConnectionBroken as error:
            self.replace_with_problem(500, f"The function failed: {error}.", "inference-connection")
            return
        except OSError as error:
            self.replace_with_problem(502, _DISK_FULL_DETAIL.format(error.strerror), "nvcf-worker-service")
            return
        if connection.status >= 400:
            body, _ = next(self.chunks())
            quoted = body[:_MAX_QUOTED_BYTES].decode(errors="replace")
            self.replace_with_problem(connection.status, _error_message(body), "inference-service", responseBody=quoted)
            return
        try:
            await self._add_outputs(connection, request_id, output_dir, limit)
        except OSError as error:
            detail = _DISK_FULL_DETAIL if error.errno in DISK_FULL else "The output directory cannot be read: {}."
            self.replace_with_problem(502, detail.format(error.strerror), "nvcf-worker-service")

    async def _add_outputs(self, connection: HttpConnection, request_id: str, output_dir: str, limit: int) -> None:
        too_large = f"The result is larger than {limit} bytes (FNPLANE_MAX_RESULT_BYTES). A direct call has no limit."
        size, files = self._body.tell(), await asyncio.to_thread(output_files, output_dir)
        if size + sum(files.values()) > limit:
            self.replace_with_problem(502, too_large, "nvcf-worker-service")
        elif files or size > MAX_INLINE_BYTES:
            await asyncio.to_thread(self._replace_with_archive, f"{request_id}.response", output_dir, files)
        else:
            self._set_status_and_headers(connection.status, connection.headers)

    def _set_status_and_headers(self, status: int, headers: Headers) -> None:
        self.status = status
        self.headers = with_content_length(headers, self.size)

    def replace_with_problem(self, status: int, detail: str, source: str, **extensions: str) -> None:
        """Discard what was buffered, and make the result an `application/problem+json` error response."""
        self.close()
        self._body = SpooledTemporaryFile(MAX_INLINE_BYTES)  # noqa: SIM115
        self._body.write(json.dumps(problem_body(status, detail, source=source) | extensions).encode())
        self._set_status_and_headers(status, [(b"content-type", b"application/problem+json")])

    def _replace_with_archive(self, name: str, output_dir: str, files: dict[str, int]) -> None:
        response_body, self._body = self._body, SpooledTemporaryFile(MAX_INLINE_BYTES)  # noqa: SIM115
        with response_body, zipfile.ZipFile(self._body, "w") as archive:
            response_body.seek(0)
            with archive.open(name, "w", force_zip64=True) as member:
                shutil.copyfileobj(response_body, member)
            files.pop(name, None)
            for path, remaining in files.items():
                member_name = os.fsencode(path).decode(errors="replace")
                with open_output(output_dir, path) as file, archive.open(member_name, "w", force_zip64=True) as member:
                    # Copy only the size that was counted, in case the file grows.
                    while piece := file.read(min(remaining, CHUNK_BYTES)):
                        remaining -= member.write(piece)
        self._set_status_and_headers(200, [(b"content-type", b"application/zip")])
        self.outcome = Outcome.ARCHIVE


def with_content_length(headers: Headers, size: int) -> Headers:
    return [header for header in headers if header[0] != b"content-length"] + [(b"content-length", b"%d" % size)]


def _error_message(body: bytes) -> str:
    with suppress(ValueError, KeyError, TypeError, RecursionError):
        if isinstance(error := json.loads(body)["error"], str):
            return error
    return "Inference error"
