"""The shared entry point of the jobs that the control plane's Helm chart and Compose file run."""

import asyncio
import logging
import signal
import sys
from collections.abc import Callable, Coroutine
from typing import Any

from fnplane_contracts.errors import DomainError, Misconfigured


def run(main: Callable[[], Coroutine[Any, Any, None]]) -> None:
    """Run a job's `main` coroutine.

    If it raises `Misconfigured` or a `DomainError`, print the error in one line and exit with status 1.
    """
    logging.getLogger("cassandra").setLevel(logging.CRITICAL)  # The driver logs a traceback for each failed connection.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))  # PID 1 ignores SIGTERM by default.
    try:
        asyncio.run(main())
    except (Misconfigured, DomainError) as error:
        sys.exit(f"fnplane: {error}")
