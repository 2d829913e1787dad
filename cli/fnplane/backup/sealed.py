"""A file of frames under a passphrase. None can be read, changed, moved or dropped without it.

docs/backup.md describes the format. Every later release must read it, so a change needs a new `_FORMAT`.
"""

import hmac
import os
import re
import secrets
import tempfile
import unicodedata
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import BinaryIO

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.scrypt import Scrypt

from fnplane_core.errors import Misconfigured
from fnplane_core.files import sync_directory

_FORMAT = 1
_SALT_BYTES = _CHECK_BYTES = 16
_LENGTH_BYTES = 4
_END = b""


def require_absent(path: Path) -> None:
    if os.path.lexists(path):
        raise Misconfigured(f"{path} already exists. Remove it, or choose another name.")


@contextmanager
def writing(path: Path, passphrase: str) -> Iterator[Callable[[bytes], None]]:
    """The file appears, for its owner alone, only if the block ends well."""
    salt = secrets.token_bytes(_SALT_BYTES)
    cipher, check = _derive(passphrase, salt)
    header = b"fnplane backup %d\n" % _FORMAT + salt + check
    numbers = count()
    try:
        descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=".fnplane-backup-")
        try:
            with os.fdopen(descriptor, "wb") as draft:

                def write(frame: bytes) -> None:
                    sealed = cipher.encrypt(_nonce(next(numbers)), zlib.compress(frame), header)
                    draft.write(len(sealed).to_bytes(_LENGTH_BYTES) + sealed)

                draft.write(header)
                yield write
                write(_END)
                draft.flush()
                os.fsync(descriptor)
            _publish(Path(name), path)
        finally:
            Path(name).unlink(missing_ok=True)
    except OSError as error:
        raise Misconfigured(f"{path} cannot be written: {error.strerror}.") from None


class Reader:
    """Each iteration begins at the first frame, and raises on reaching any damage."""

    def __init__(self, file: BinaryIO, passphrase: Callable[[], str]) -> None:
        self._file = file
        self._damaged = Misconfigured(f"{file.name} is damaged: it has been cut short or altered.")
        title = re.fullmatch(rb"fnplane backup (\d+)\n", file.readline(32))
        if title is None:
            raise Misconfigured(f"{file.name} is not a backup of fnplane.")
        if int(title[1]) > _FORMAT:
            raise Misconfigured(f"{file.name} was made by a newer fnplane, in format {int(title[1])}. Upgrade first.")
        salt, check = self._read(_SALT_BYTES), self._read(_CHECK_BYTES)
        self._header = title[0] + salt + check
        self._cipher, expected = _derive(passphrase(), salt)
        if not hmac.compare_digest(check, expected):
            raise Misconfigured(f"The passphrase does not open {file.name}.")

    def __iter__(self) -> Iterator[bytes]:
        self._file.seek(len(self._header))
        for number in count():
            sealed = self._read(int.from_bytes(self._read(_LENGTH_BYTES)))
            try:
                frame = zlib.decompress(self._cipher.decrypt(_nonce(number), sealed, self._header))
            except InvalidTag:
                raise self._damaged from None
            if frame == _END:
                break
            yield frame
        if self._file.read(1):
            raise self._damaged

    def _read(self, size: int) -> bytes:
        # Asked first, since a damaged length could be gigabytes.
        if size > os.fstat(self._file.fileno()).st_size - self._file.tell():
            raise self._damaged
        return self._file.read(size)


@contextmanager
def reading(path: Path, passphrase: Callable[[], str]) -> Iterator[Reader]:
    try:
        with path.open("rb") as file:
            yield Reader(file, passphrase)
    except OSError as error:
        raise Misconfigured(f"{path} cannot be read: {error.strerror or error}.") from None


def _derive(passphrase: str, salt: bytes) -> tuple[AESGCM, bytes]:
    """The cipher, and a value that tells a wrong passphrase from a damaged file."""
    # Keyboards differ in how they compose an accent.
    typed = unicodedata.normalize("NFC", passphrase).encode(errors="surrogateescape")
    derived = Scrypt(salt, 32 + _CHECK_BYTES, n=2**17, r=8, p=1).derive(typed)
    return AESGCM(derived[:32]), derived[32:]


def _nonce(number: int) -> bytes:
    """Counting is safe, as the salt gives each file a key of its own."""
    return number.to_bytes(12)


def _publish(draft: Path, path: Path) -> None:
    try:
        path.hardlink_to(draft)  # Unlike a rename, it fails if the name has been taken meanwhile.
    except OSError:
        require_absent(path)
        draft.rename(path)  # Some file systems have no links.
    sync_directory(path.parent)
