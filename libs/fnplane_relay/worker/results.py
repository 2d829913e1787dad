"""Gathering a function's whole answer, as `pexec` returns it."""

import json
from contextlib import suppress
from tempfile import SpooledTemporaryFile
from typing import Self

from fnplane_relay.frames import CHUNK_BYTES, Headers
from fnplane_relay.headers import HOP_BY_HOP, end_to_end
from fnplane_relay.http import Connection

INLINE_BYTES = 5 * 1024 * 1024

_DROPPED = HOP_BY_HOP | {b"content-length"}


class NoResult(Exception):
    """The caller gets a problem in place of the function's answer."""

    def __init__(self, status: int, detail: str, source: str) -> None:
        super().__init__(detail)
        self.status = status
        self.source = source


class Result:
    def __init__(self, status: int, headers: Headers) -> None:
        self.status = status
        self.size = 0
        self._headers = headers
        self._file = SpooledTemporaryFile(INLINE_BYTES)  # noqa: SIM115 (Closed by `__exit__`.)
        self._offset = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    @property
    def headers(self) -> Headers:
        return [*self._headers, (b"content-length", b"%d" % self.size)]

    def append(self, body: bytes) -> None:
        self.size += self._file.write(body)

    def read(self) -> tuple[bytes, bool]:
        self._file.seek(self._offset)
        body = self._file.read(CHUNK_BYTES)
        self._offset += len(body)
        return body, self._offset == self.size


async def collect(connection: Connection, limit: int) -> Result:
    result = Result(connection.status, end_to_end(connection.headers, _DROPPED))
    try:
        end = False
        while not end:
            body, end = await connection.read()
            result.append(body)
            if result.size > limit:
                detail = (
                    f"The result is larger than {limit} bytes (FNPLANE_MAX_RESULT_BYTES). A direct call has no limit."
                )
                raise NoResult(502, detail, "nvcf-worker-service")
        if result.status >= 400:
            raise NoResult(result.status, _error_in(result.read()[0]), "inference-service")
    except BaseException:
        result.__exit__()
        raise
    return result


def _error_in(body: bytes) -> str:
    with suppress(ValueError, KeyError, TypeError, RecursionError):
        if isinstance(error := json.loads(body)["error"], str):
            return error.encode(errors="replace").decode()
    return "Inference error"
