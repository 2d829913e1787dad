"""A task's progress file, and the rules that it must keep."""

import json
import math
import re
from datetime import datetime, timedelta
from typing import Annotated
from uuid import UUID

from pydantic import AwareDatetime, Field, JsonValue, ValidationError

from fnplane_core.clients.tasks import PROGRESS_BYTES, Progress
from fnplane_core.wire import Text, Wire, iso_duration
from fnplane_relay.worker.outputs import open_output

FILE = "progress"

_RESULT_NAME = re.compile(r"(?!\.\.?$)[A-Za-z0-9!_.*'()-]{1,190}")


class Broken(Exception):
    """The message says which rule, and never repeats what was written."""


class Written(Wire):
    percent_complete: Annotated[int, Field(ge=0, le=100, strict=True)]
    last_updated_at: AwareDatetime
    task_id: str = ""
    name: Annotated[Text, Field(max_length=256)] = ""
    metadata: dict[str, JsonValue] = Field(default_factory=dict)

    @property
    def progress(self) -> Progress:
        return Progress(percent=self.percent_complete, name=self.name, metadata=self.metadata)

    def require_fresh(self, now: datetime, timeout: timedelta) -> None:
        if self.percent_complete < 100 and now - self.last_updated_at > timeout:
            raise Broken(f"lastUpdatedAt is more than {iso_duration(timeout)} old")


def read(directory: str) -> bytes | None:
    try:
        with open_output(directory, FILE) as file:
            return file.read(PROGRESS_BYTES + 1)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise Broken(f"it cannot be read ({error.strerror})") from error


def parse(text: bytes, task_id: UUID, *, uploads: bool) -> Written:
    if len(text) > PROGRESS_BYTES:
        raise Broken(f"it is larger than {PROGRESS_BYTES} bytes")
    try:
        written = Written.model_validate_json(json.dumps(json.loads(text, parse_constant=_finite, parse_float=_finite)))
    except ValidationError as error:
        first = error.errors()[0]
        raise Broken(": ".join([*map(str, first["loc"][:1]), first["msg"]])) from None
    except (ValueError, RecursionError) as error:
        raise Broken(f"it is not JSON ({error})") from None
    if written.task_id.lower() not in ("", str(task_id)):
        raise Broken("taskId is not this task's")
    if written.name and written.percent_complete == 0:
        raise Broken("percentComplete must be at least 1 once there is a name")
    if uploads and written.name and not _RESULT_NAME.fullmatch(written.name):
        raise Broken("name must be that of a directory beside it: 1 to 190 letters, digits and !-_.*'()")
    return written


def _finite(text: str) -> float | None:
    """Python writes a loss that has diverged as NaN, which JSON lacks."""
    return number if math.isfinite(number := float(text)) else None
