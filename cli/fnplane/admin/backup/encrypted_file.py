"""Reads and writes the backup file format.

A file is a sequence of frames (length-prefixed pieces of data), encrypted with a key that is derived from a passphrase.
Someone without the passphrase cannot read a frame. If they change, reorder or drop frames, the reader detects it.

docs/how-to/backup.md describes the format. Every later release must be able to read today's files, so any change to the
format needs a new `_FORMAT_VERSION`.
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

from fnplane_contracts.errors import Misconfigured
from fnplane_core.files import sync_directory

STANDARD_STREAM = Path("-")

_FORMAT_VERSION = 2
_SALT_BYTES = _CHECK_BYTES = 16
_LENGTH_BYTES = 4
_END_FRAME = b""


def require_unused_path(path: Path) -> None:
    """Raise `Misconfigured` if writing a backup to `path` would overwrite a file or print to a terminal."""
    if path == STANDARD_STREAM:
        if sys.stdout.isatty():
            raise Misconfigured("A backup is not written to a terminal. Redirect the output, or name a file.")
    elif os.path.lexists(path):
        raise Misconfigured(f"{path} already exists. Remove it, or choose another name.")


class FrameWriter:
    """A callable that compresses and encrypts one frame (a piece of data), and appends it to a backup file."""

    def __init__(self, file: BinaryIO, passphrase: str) -> None:
        salt = secrets.token_bytes(_SALT_BYTES)
        self._cipher, check = _derive_key(passphrase, salt)
        self._header = b"fnplane backup %d\n" % _FORMAT_VERSION + salt + check
        self._frame_numbers = count()
        self._file = file
        file.write(self._header)

    def __call__(self, frame: bytes, *, compress: bool = True) -> None:
        compressed = zlib.compress(frame, zlib.Z_DEFAULT_COMPRESSION if compress else zlib.Z_NO_COMPRESSION)
        ciphertext = self._cipher.encrypt(_nonce(next(self._frame_numbers)), compressed, self._header)
        self._file.write(len(ciphertext).to_bytes(_LENGTH_BYTES) + ciphertext)


@contextmanager
def open_writer(path: Path, passphrase: str) -> Iterator[FrameWriter]:
    """Open a backup for writing, as a context manager. The destination is a file or standard output.

    If the `with` block raises, no file is created. Data that went to standard output cannot be taken back, but it then
    lacks the end-of-backup marker, so a reader rejects it as damaged.
    """
    is_stream = path == STANDARD_STREAM
    try:
        with os.fdopen(sys.stdout.fileno(), "wb", closefd=False) if is_stream else _create_atomically(path) as file:
            yield (write := FrameWriter(file, passphrase))
            write(_END_FRAME)
            file.flush()
            if _is_regular_file(file):
                os.fsync(file.fileno())
    except OSError as error:
        name = "Standard output" if is_stream else path
        raise Misconfigured(f"{name} cannot be written: {error.strerror}.") from None


class FrameReader:
    """Iterates over the decrypted frames (pieces of data) of a backup file.

    Every new iteration starts again from the first frame. It raises `Misconfigured` when it reaches a part of the file
    that was altered or cut off.
    """

    def __init__(self, file: BinaryIO, name: str, passphrase: Callable[[], str]) -> None:
        self._file = file
        self._damaged_error = Misconfigured(f"{name} is damaged: it has been cut short or altered.")
        magic = re.fullmatch(rb"fnplane backup (\d+)\n", file.readline(32))
        if magic is None:
            raise Misconfigured(f"{name} is not a backup of fnplane.")
        if int(magic[1]) > _FORMAT_VERSION:
            raise Misconfigured(f"{name} was made by a newer fnplane, in format {int(magic[1])}. Upgrade first.")
        salt, check = self._read(_SALT_BYTES), self._read(_CHECK_BYTES)
        self._header = magic[0] + salt + check
        self.id = salt.hex()
        """An id that is unique to this backup."""
        self._cipher, expected = _derive_key(passphrase(), salt)
        if not hmac.compare_digest(check, expected):
            raise Misconfigured(f"The passphrase does not open {name}.")

    def __iter__(self) -> Iterator[bytes]:
        self._file.seek(len(self._header))
        for number in count():
            ciphertext = self._read(int.from_bytes(self._read(_LENGTH_BYTES)))
            try:
                frame = zlib.decompress(self._cipher.decrypt(_nonce(number), ciphertext, self._header))
            except InvalidTag:
                raise self._damaged_error from None
            if frame == _END_FRAME:
                break
            yield frame
        if self._file.read(1):
            raise self._damaged_error

    def _read(self, size: int) -> bytes:
        # Check against the file's size before reading, because a damaged length could be gigabytes.
        if size > os.fstat(self._file.fileno()).st_size - self._file.tell():
            raise self._damaged_error
        return self._file.read(size)


@contextmanager
def open_reader(path: Path, passphrase: Callable[[], str]) -> Iterator[FrameReader]:
    """Open a backup for reading. Piped input is first copied to a temporary file, as a restore reads it twice."""
    is_stream = path == STANDARD_STREAM
    name = "Standard input" if is_stream else str(path)
    if is_stream and sys.stdin.isatty():
        raise Misconfigured("A backup is not read from a terminal. Redirect the input, or name a file.")
    try:
        with ExitStack() as stack:
            file = sys.stdin.buffer if is_stream else stack.enter_context(path.open("rb"))
            yield FrameReader(
                file if _is_regular_file(file) else stack.enter_context(_spool_to_file(file)), name, passphrase
            )
    except OSError as error:
        raise Misconfigured(f"{name} cannot be read: {error.strerror or error}.") from None


@contextmanager
def _spool_to_file(pipe: BinaryIO) -> Iterator[BinaryIO]:
    with ExitStack() as stack:
        try:
            copy = stack.enter_context(tempfile.TemporaryFile())
            # Closed inside the try, so that a full disk is caught.
            with os.fdopen(copy.fileno(), "wb", closefd=False) as temporary:
                shutil.copyfileobj(pipe, temporary)
        except OSError as error:
            raise Misconfigured(f"The backup cannot be copied from its pipe to TMPDIR: {error.strerror}.") from None
        copy.seek(0)
        yield copy


def _is_regular_file(file: BinaryIO) -> bool:
    return stat.S_ISREG(os.fstat(file.fileno()).st_mode)


def _derive_key(passphrase: str, salt: bytes) -> tuple[AESGCM, bytes]:
    """Derive a cipher and a check value from a passphrase.

    The check value is stored in the file's header. It lets a reader distinguish a wrong passphrase from a damaged file.
    """
    # Normalise the passphrase, because keyboards encode accented letters in different ways.
    normalised = unicodedata.normalize("NFC", passphrase).encode(errors="surrogateescape")
    derived = Scrypt(salt, 32 + _CHECK_BYTES, n=2**17, r=8, p=1).derive(normalised)
    return AESGCM(derived[:32]), derived[32:]


def _nonce(number: int) -> bytes:
    """Return the encryption nonce for a frame, which is simply the frame's number.

    A nonce must never repeat under one key. A counter is enough, because a random salt gives each file its own key.
    """
    return number.to_bytes(12)


@contextmanager
def _create_atomically(path: Path) -> Iterator[BinaryIO]:
    """Yield a temporary file that only its owner can read, and move it to `path` if the block succeeds."""
    descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=".fnplane-backup-")
    try:
        with os.fdopen(descriptor, "wb") as temporary:
            yield temporary
        _publish(Path(name), path)
    finally:
        Path(name).unlink(missing_ok=True)


def _publish(temporary: Path, path: Path) -> None:
    """Give the finished file its final name, without overwriting another file."""
    try:
        path.hardlink_to(temporary)  # Unlike a rename, this fails if the name has been taken meanwhile.
    except OSError:
        require_unused_path(path)
        temporary.rename(path)  # Some file systems do not support hard links.
    sync_directory(path.parent)
