"""How each of these programs starts and ends."""

import asyncio
import logging
import signal
import sys
from collections.abc import Callable, Coroutine
from typing import Any

from fnplane_core.errors import DomainError, Misconfigured


def run(main: Callable[[], Coroutine[Any, Any, None]]) -> None:
    """A refusal is one line, and exit status 1."""
    logging.getLogger("cassandra").setLevel(logging.CRITICAL)  # It prints a trace for every failed connection.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))  # Process 1 would ignore it.
    try:
        asyncio.run(main())
    except (Misconfigured, DomainError) as error:
        sys.exit(f"fnplane: {error}")
