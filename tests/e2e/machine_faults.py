"""A wall clock that steps and a disk that fills, for the processes of one test. Both need root."""

import errno
import itertools
import subprocess
import time

from tests.containers.packages import need
from tests.waiting import until

FAKETIME = "/usr/$LIB/faketime/libfaketimeMT.so.1"


class SteppedClock:
    """The wall clock of the processes that have `environment`. Their monotonic clock is the real one.

    `time.sleep` fails in them, so a test's program waits with `select`.
    """

    def __init__(self, file):
        need({"faketime": "faketime"})
        self._file = file
        self.environment = {
            "LD_PRELOAD": FAKETIME,
            "FAKETIME_TIMESTAMP_FILE": str(file),
            "FAKETIME_CACHE_DURATION": "0",  # It reads the file once a second. With no cache, a plane crawls.
            "FAKETIME_DONT_FAKE_MONOTONIC": "1",
            "FAKETIME_FORCE_MONOTONIC_FIX": "0",  # With it, threads spin while they wait for the interpreter.
        }
        file.write_text("+0\n")

    def set(self, seconds_ahead):
        """Returns once every process will see the step."""
        (draft := self._file.with_suffix(".new")).write_text(f"{seconds_ahead:+d}\n")
        draft.replace(self._file)
        second = int(time.time())
        until(lambda: time.time() > second + 1)


class SmallDisk:
    """A small file system at `path`, for as long as the block lasts."""

    def __init__(self, path, megabytes=32):
        self.path = path
        self._options = f"size={megabytes}m,nr_inodes=2000,mode=700"
        self._names = itertools.count()

    def __enter__(self):
        self.path.mkdir(parents=True, exist_ok=True)
        subprocess.run(["mount", "--types", "tmpfs", "--options", self._options, "small", self.path], check=True)
        return self

    def __exit__(self, *_):
        subprocess.run(["umount", "--lazy", self.path], check=True)

    def fill(self, what):
        """Use up all of its `"bytes"` or its `"inodes"`."""
        try:
            while True:
                with (self.path / f"filler-{next(self._names)}").open("wb", buffering=0) as file:
                    while what == "bytes":
                        file.write(bytes(1 << 20))
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise

    def free(self):
        for path in self.path.glob("filler-*"):
            path.unlink()
