"""A file of frames under a passphrase. None can be read, changed, moved or dropped without it.

docs/backup.md describes the format. Every later release must read it, so a change needs a new `_FORMAT`.
"""

import hmac
import os
import re
import secrets
import shutil
import stat
import sys
import tempfile
import unicodedata
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path
from typing import BinaryIO

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.scrypt import Scrypt

from fnplane_core.errors import Misconfigured
from fnplane_core.files import sync_directory

STANDARD_STREAM = Path("-")

_FORMAT = 2
_SALT_BYTES = _CHECK_BYTES = 16
_LENGTH_BYTES = 4
_END = b""


def require_free(path: Path) -> None:
    """Raise unless a backup can be written there without overwriting anything."""
    if path == STANDARD_STREAM:
        if sys.stdout.isatty():
            raise Misconfigured("A backup is not written to a terminal. Redirect the output, or name a file.")
    elif os.path.lexists(path):
        raise Misconfigured(f"{path} already exists. Remove it, or choose another name.")


class Writer:
    def __init__(self, file: BinaryIO, passphrase: str) -> None:
        salt = secrets.token_bytes(_SALT_BYTES)
        self._cipher, check = _derive(passphrase, salt)
        self._header = b"fnplane backup %d\n" % _FORMAT + salt + check
        self._numbers = count()
        self._file = file
        file.write(self._header)

    def __call__(self, frame: bytes, *, compress: bool = True) -> None:
        packed = zlib.compress(frame, zlib.Z_DEFAULT_COMPRESSION if compress else zlib.Z_NO_COMPRESSION)
        sealed = self._cipher.encrypt(_nonce(next(self._numbers)), packed, self._header)
        self._file.write(len(sealed).to_bytes(_LENGTH_BYTES) + sealed)


@contextmanager
def writing(path: Path, passphrase: str) -> Iterator[Writer]:
    """Write a backup. Unless the block ends well no file appears, and standard output lacks the last frame."""
    is_stream = path == STANDARD_STREAM
    try:
        with os.fdopen(sys.stdout.fileno(), "wb", closefd=False) if is_stream else _new_file(path) as file:
            yield (write := Writer(file, passphrase))
            write(_END)
            file.flush()
            if _is_regular(file):
                os.fsync(file.fileno())
    except OSError as error:
        name = "Standard output" if is_stream else path
        raise Misconfigured(f"{name} cannot be written: {error.strerror}.") from None


class Reader:
    """Each iteration begins at the first frame, and raises on reaching any damage."""

    def __init__(self, file: BinaryIO, name: str, passphrase: Callable[[], str]) -> None:
        self._file = file
        self._damaged = Misconfigured(f"{name} is damaged: it has been cut short or altered.")
        title = re.fullmatch(rb"fnplane backup (\d+)\n", file.readline(32))
        if title is None:
            raise Misconfigured(f"{name} is not a backup of fnplane.")
        if int(title[1]) > _FORMAT:
            raise Misconfigured(f"{name} was made by a newer fnplane, in format {int(title[1])}. Upgrade first.")
        salt, check = self._read(_SALT_BYTES), self._read(_CHECK_BYTES)
        self._header = title[0] + salt + check
        self.id = salt.hex()
        """Tells this backup from every other."""
        self._cipher, expected = _derive(passphrase(), salt)
        if not hmac.compare_digest(check, expected):
            raise Misconfigured(f"The passphrase does not open {name}.")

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
    """Open a backup. One that comes through a pipe is first copied to a temporary file, as it is read twice."""
    is_stream = path == STANDARD_STREAM
    name = "Standard input" if is_stream else str(path)
    if is_stream and sys.stdin.isatty():
        raise Misconfigured("A backup is not read from a terminal. Redirect the input, or name a file.")
    try:
        with ExitStack() as stack:
            file = sys.stdin.buffer if is_stream else stack.enter_context(path.open("rb"))
            yield Reader(file if _is_regular(file) else stack.enter_context(_spooled(file)), name, passphrase)
    except OSError as error:
        raise Misconfigured(f"{name} cannot be read: {error.strerror or error}.") from None


@contextmanager
def _spooled(pipe: BinaryIO) -> Iterator[BinaryIO]:
    with ExitStack() as stack:
        try:
            copy = stack.enter_context(tempfile.TemporaryFile())
            with os.fdopen(copy.fileno(), "wb", closefd=False) as draft:  # Closed here, where a full disk is caught.
                shutil.copyfileobj(pipe, draft)
        except OSError as error:
            raise Misconfigured(f"The backup cannot be copied from its pipe to TMPDIR: {error.strerror}.") from None
        copy.seek(0)
        yield copy


def _is_regular(file: BinaryIO) -> bool:
    return stat.S_ISREG(os.fstat(file.fileno()).st_mode)


def _derive(passphrase: str, salt: bytes) -> tuple[AESGCM, bytes]:
    """The cipher, and a value that tells a wrong passphrase from a damaged file."""
    # Keyboards differ in how they compose an accent.
    typed = unicodedata.normalize("NFC", passphrase).encode(errors="surrogateescape")
    derived = Scrypt(salt, 32 + _CHECK_BYTES, n=2**17, r=8, p=1).derive(typed)
    return AESGCM(derived[:32]), derived[32:]


def _nonce(number: int) -> bytes:
    """Counting is safe, as the salt gives each file a key of its own."""
    return number.to_bytes(12)


@contextmanager
def _new_file(path: Path) -> Iterator[BinaryIO]:
    """A file for its owner alone, which gets its name only if the block ends well."""
    descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=".fnplane-backup-")
    try:
        with os.fdopen(descriptor, "wb") as draft:
            yield draft
        _publish(Path(name), path)
    finally:
        Path(name).unlink(missing_ok=True)


def _publish(draft: Path, path: Path) -> None:
    try:
        path.hardlink_to(draft)  # Unlike a rename, it fails if the name has been taken meanwhile.
    except OSError:
        require_free(path)
        draft.rename(path)  # Some file systems have no links.
    sync_directory(path.parent)
