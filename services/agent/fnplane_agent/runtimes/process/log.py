"""Streams the log file of an instance that runs as a process, across its rotation from `log` to `log.old`."""

import asyncio
import os
import re
from collections.abc import AsyncGenerator, Callable, Reversible
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from fnplane_agent.logs.reading import MAX_LINE_BYTES, LineSplitter, LogFragment

LINE_PREFIX = re.compile(rb"^\x1e([0-9]{1,12}):([0-9]{1,19}) ", re.MULTILINE)
_POLL_SECONDS = 0.2
_TYPICAL_LINE_BYTES = 100


class _PrefixParser:
    """Parses the prefix that the supervisor process puts on each line of an instance's log.

    The prefix holds a time and a file number, which goes up by one each time that the log is rotated. If the number
    rises by more than one between two lines, some lines between them were lost.
    """

    def __init__(self, file_number: int) -> None:
        self._file_number = file_number
        self._time = 0
        self.has_skipped = False
        self.file_time = 0

    def fragment(self, text: bytes, cursor: str, *, continues: bool) -> LogFragment:
        """Return a log line as a `LogFragment`, after removing the prefix that the supervisor process added.

        The prefix holds the line's time, and a number that counts the log's rotations. An instance that was started by
        the previous release of fnplane writes lines without a prefix. For such a line, the log file's modification time
        is used as the line's time.
        """
        is_after_gap, self.has_skipped = self.has_skipped, False
        if not continues and (prefix := LINE_PREFIX.match(text)):
            is_after_gap |= int(prefix[1]) > self._file_number + 1
            self._file_number, self._time, text = int(prefix[1]), int(prefix[2]), text[prefix.end() :]
        return LogFragment(self._time or self.file_time, text, f"{cursor}:{self._file_number}", is_after_gap)


async def follow(
    instance_dir: Path, is_running: Callable[[], bool], cursor: str, last: int | None = None
) -> AsyncGenerator[LogFragment, None]:
    """Yield the raw pieces of a process's log, until the process has exited and its whole log is read.

    Reading starts after the saved position `cursor`, which has the form `inode:offset:file number`. The file number
    counts how often the log has been rotated. A cursor without a file number is accepted too, because the previous
    release of fnplane saved cursors in that form.
    """
    inode, offset, file_number, *_ = map(int, f"{cursor or '0:0'}:-1".split(":"))
    lines, parser, files = LineSplitter(), _PrefixParser(file_number), dict[int, BinaryIO]()
    newest = str(instance_dir / "log")
    try:
        _open_new_files(instance_dir, files)
        if inode in files and offset <= _size(files[inode]) and _has_file_number(files[inode], file_number):
            files[inode].seek(offset)
            for older in list(files)[: list(files).index(inode)]:
                files.pop(older).close()
        if last:
            parser.has_skipped = _seek_to_tail(files.values(), last * _TYPICAL_LINE_BYTES)
        while True:
            is_last, rest, state = not is_running(), lines.rest, _state_of(newest)
            _open_new_files(instance_dir, files)
            for inode, file in list(files.items()):
                while chunk := file.read(65536):
                    offset, parser.file_time = file.tell(), os.fstat(file.fileno()).st_mtime_ns
                    for text, bytes_after in lines.feed(chunk):
                        yield parser.fragment(text, f"{inode}:{offset - bytes_after}", continues=lines.continues)
                    await asyncio.sleep(0)
                if len(files) > 1:  # A newer file existed before this one was read, so this one is complete.
                    files.pop(inode).close()
            if is_last:
                break
            if lines.rest and lines.rest != rest:
                yield LogFragment(parser.file_time, LINE_PREFIX.sub(b"", lines.rest), "", is_preview=True)
            await asyncio.sleep(_POLL_SECONDS)
            # A host may follow hundreds of quiet logs, and this check costs far less than reopening the files.
            while _state_of(newest) == state and is_running():  # noqa: ASYNC110
                await asyncio.sleep(_POLL_SECONDS)
        if lines.rest:
            yield parser.fragment(lines.rest, f"{inode}:{offset}", continues=lines.continues)
    finally:
        for file in files.values():
            file.close()


def _state_of(path: str) -> tuple[int, int, int] | None:
    """Return a value that changes when a file is appended to or replaced."""
    try:
        stat = os.stat(path)  # noqa: PTH116
    except FileNotFoundError:
        return None
    return stat.st_ino, stat.st_size, stat.st_mtime_ns


def _size(file: BinaryIO) -> int:
    return os.fstat(file.fileno()).st_size


def _has_file_number(file: BinaryIO, number: int) -> bool:
    """Return whether `file` could be the log file that a saved read position refers to.

    A saved position identifies its file by inode, but a new log file soon reuses the inode of a deleted one. The
    position therefore also holds `number`, which counts the log's rotations. Each log line starts with that count, so
    this compares `number` with the count on the file's first line.
    """
    prefix = LINE_PREFIX.search(os.pread(file.fileno(), 2 * MAX_LINE_BYTES, 0))
    return prefix is None or number < 0 or int(prefix[1]) <= number + 1  # A huge line can span two files.


def _seek_to_tail(files: Reversible[BinaryIO], tail_bytes: int) -> bool:
    """Skip ahead in the log files to the first line that starts within the last `tail_bytes` of the log.

    Return whether any unread data was skipped.
    """
    has_skipped = False
    for file in reversed(files):
        if (unread := (size := _size(file)) - file.tell()) > tail_bytes:
            has_skipped = True
            file.seek(size - tail_bytes + os.pread(file.fileno(), tail_bytes, size - tail_bytes).find(b"\n", 0, -1) + 1)
        tail_bytes = max(0, tail_bytes - unread)
    return has_skipped


def _open_new_files(instance_dir: Path, files: dict[int, BinaryIO]) -> None:
    """Open the log files that are newer than all those in `files`, and add them to it, oldest first.

    `files` is keyed by inode, which is safe because an open file's inode cannot be reused.
    """
    opened = []
    for name in ("log", "log.old"):  # In this order, a rotation between the two opens misses neither file.
        with suppress(FileNotFoundError):
            opened.append((instance_dir / name).open("rb", buffering=0))
    new = dict[int, BinaryIO]()
    for file in opened:
        inode = os.fstat(file.fileno()).st_ino
        if inode in files:
            break
        new.setdefault(inode, file)
    files.update(reversed(new.items()))
    for file in opened:
        if file not in new.values():
            file.close()
