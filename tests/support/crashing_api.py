"""Runs `fnplane serve api`, and kills it at each step of a rollout: once before the step is recorded, and once after.

After each crash, this program prints a line. It starts the service again when a file named `restart` appears.
"""

import itertools
import os
import signal
import time
from pathlib import Path

import fnplane_api.app  # noqa: F401  # It is imported once, so that each restart is quick.
from fnplane.main import app
from fnplane_api.rollouts.store import RolloutLock
from fnplane_core.store import Table


def progress_of(lock):
    return lock and (lock.current.id, lock.current.status, lock.current.steps)


def crash_when_a_step_is_recorded(*, before):
    def crashing(write):
        async def crash_or_write(table, record):
            if not isinstance(record, RolloutLock) or progress_of(await table.get(*record.key)) == progress_of(record):
                return await write(table, record)
            if not before:
                await write(table, record)
            return os.kill(os.getpid(), signal.SIGKILL)

        return crash_or_write

    Table.insert, Table.replace = crashing(Table.insert), crashing(Table.replace)


if __name__ == "__main__":
    for crashes in itertools.count(1):
        if os.fork() == 0:
            crash_when_a_step_is_recorded(before=crashes % 2)
            app()
        os.wait()
        print(f"Crash {crashes}.", flush=True)
        while not Path("restart").exists():
            time.sleep(0.02)
        Path("restart").unlink()
