"""Keeps the pauses of Python's garbage collector short in a process that serves calls.

A collection takes about a millisecond for every 2,000 objects that it scans, and nothing else runs meanwhile. So each
generation is collected while it is small, and the survivors of a slow full collection are frozen, which leaves them out
of later ones. A frozen object is still freed when its last reference goes, unless it is part of a cycle. To free such
cycles, everything is scanned once the number of objects or the resident memory has doubled, if possible while the
process is idle.
"""

import asyncio
import gc
import os
import sys
import time

THRESHOLDS = (10_000, 0, 0)  # Relaying calls creates few reference cycles, so collections are rare.
_SLOW_SECONDS = 0.01
_CHECK_SECONDS = 10
_IDLE_CPU_SHARE = 0.02
_MAX_POSTPONED_CHECKS = 60
_SWITCH_INTERVAL_SECONDS = 0.001


def suspend_during_start() -> None:
    """Collect next to no garbage until `warm_up_until` says that the process has started.

    A start creates half a million objects, and almost no garbage. Scanning them would take a tenth of its time.
    """
    gc.set_threshold(1_000_000)


class GcTuner:
    """Applies the policy that this module describes, while `run` runs."""

    def __init__(self, check_seconds: float = _CHECK_SECONDS) -> None:
        self._check_seconds = check_seconds
        self._began = 0.0
        self._has_frozen = False

    async def run(self) -> None:
        gc.set_threshold(*THRESHOLDS)
        # The loop waits this long for a busy thread after each system call, and a call makes several.
        sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)
        statm = os.open("/proc/self/statm", os.O_RDONLY)  # Kept open, as a busy process may run out of descriptors.
        gc.callbacks.append(self._on_collection)
        try:
            while True:
                await self._wait_for_growth(statm)
                gc.unfreeze()
                gc.collect()
                self._has_frozen = False
        finally:
            gc.callbacks.remove(self._on_collection)
            os.close(statm)

    async def _wait_for_growth(self, statm: int) -> None:
        # Memory alone would miss garbage that fills freed space, and the count alone would miss a few large bodies.
        most_blocks, most_pages, postponed = 2 * sys.getallocatedblocks(), 2 * _resident_pages(statm), 0
        while postponed < _MAX_POSTPONED_CHECKS:
            cpu_before = time.process_time()
            await asyncio.sleep(self._check_seconds)
            has_doubled = sys.getallocatedblocks() > most_blocks or _resident_pages(statm) > most_pages
            postponed = postponed + 1 if self._has_frozen and has_doubled else 0
            if postponed and time.process_time() - cpu_before < _IDLE_CPU_SHARE * self._check_seconds:
                return

    def _on_collection(self, phase: str, details: dict[str, int]) -> None:
        if phase == "start":
            self._began = time.thread_time()
        elif details["generation"] == 2 and time.thread_time() - self._began > _SLOW_SECONDS:
            gc.freeze()
            self._has_frozen = True


def _resident_pages(statm: int) -> int:
    return int(os.pread(statm, 256, 0).split()[1])
