"""Finishes, in the background, the work that a process skips in order to start sooner.

Routes, pydantic models and the like are built on first use, so a start builds only those that it needs. Once the
process is up, `warm_up_until` builds the rest, so that later requests do not pay for them.
"""

import asyncio
import gc
import time
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial

from pydantic import BaseModel

from fnplane_core.gc_pauses import THRESHOLDS, GcTuner
from fnplane_core.loops import background

_SLICE_SECONDS = 0.002

_postponed: deque[Callable[[], object]] = deque()


def postpone(build: Callable[[], object]) -> None:
    """Have the warm-up call `build`, which must take only milliseconds, and do nothing if its work is done."""
    _postponed.append(build)


async def warm_up_until(stop: asyncio.Event) -> None:
    """Wait until `stop` is set. Meanwhile, build every model and run all postponed work.

    The work runs in short slices, which leave at least half of the time to requests.
    """
    gc.freeze()  # What a start creates is never freed, so spare the collector from scanning it.
    gc.set_threshold(*THRESHOLDS)
    # A model is built faster once those that it contains are complete, and routes contain models.
    _postponed.extendleft(reversed([partial(_build_model, model) for model in _deferred_models()]))
    while _postponed and not stop.is_set():
        began = time.monotonic()
        while _postponed and time.monotonic() - began < _SLICE_SECONDS:
            _postponed.popleft()()
        await asyncio.sleep(time.monotonic() - began)
    gc.freeze()
    async with background(GcTuner().run()):
        await stop.wait()


def _build_model(model: type[BaseModel]) -> None:
    model.model_rebuild(raise_errors=False)
    model.model_config["defer_build"] = False  # Otherwise a route would in turn defer its adapter for the model.


def _deferred_models() -> list[type[BaseModel]]:
    return [model for model in dict.fromkeys(_subclasses(BaseModel)) if model.model_config.get("defer_build")]


def _subclasses(base: type[BaseModel]) -> Iterator[type[BaseModel]]:
    for subclass in base.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)
