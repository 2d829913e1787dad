"""Fault injection for the processes of one test: a wall clock that jumps, and a disk that fills. Both need root."""

import errno
import itertools
import subprocess
import time

from tests.support.servers.programs import install_debian_packages
from tests.support.waiting import until

FAKETIME = "/usr/$LIB/faketime/libfaketimeMT.so.1"


class SteppedClock:
    """A wall clock that a test can make jump, for processes that are started with the variables in `environment`.

    The monotonic clock of those processes is unaffected. `time.sleep` fails in them, so a program that a test runs
    there must wait with `select` instead.
    """

    def __init__(self, file):
        install_debian_packages({"faketime": "faketime"})
        self._file = file
        self.environment = {
            "LD_PRELOAD": FAKETIME,
            "FAKETIME_TIMESTAMP_FILE": str(file),
            # libfaketime reads the file once a second. With no cache at all, fnplane is far too slow.
            "FAKETIME_CACHE_DURATION": "0",
            "FAKETIME_DONT_FAKE_MONOTONIC": "1",
            "FAKETIME_FORCE_MONOTONIC_FIX": "0",  # With this fix on, threads spin while they wait for the GIL.
        }
        file.write_text("+0\n")

    def set(self, seconds_ahead):
        """Set the clock's offset from real time, and return once every process will see the new time."""
        (draft := self._file.with_suffix(".new")).write_text(f"{seconds_ahead:+d}\n")
        draft.replace(self._file)
        second = int(time.time())
        until(lambda: time.time() > second + 1)


class SmallDisk:
    """A context manager that mounts a small tmpfs at `path`."""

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

    def fill(self, resource):
        """Use up all of the file system's free space or inodes. `resource` is `"bytes"` or `"inodes"`."""
        try:
            while True:
                with (self.path / f"filler-{next(self._names)}").open("wb", buffering=0) as file:
                    while resource == "bytes":
                        file.write(bytes(1 << 20))
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise

    def free(self):
        for path in self.path.glob("filler-*"):
            path.unlink()
