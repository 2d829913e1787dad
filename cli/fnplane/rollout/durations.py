"""Parses the durations in a description."""

import re
from datetime import timedelta

from pydantic import TypeAdapter, ValidationError

_WRITTEN = re.compile(r"(?:(\d{1,3})d)?(?:(\d{1,6})h)?(?:(\d{1,6})m)?(?:(\d{1,8})s)?")


def duration_of(given: object) -> timedelta:
    """Parse a duration such as `90s`, `1h30m` or ISO 8601. Raise `ValueError` unless it is from 1s to 364d."""
    text = str(given).replace(" ", "")
    if parts := _WRITTEN.fullmatch(text):
        text = "P{}DT{}H{}M{}S".format(*parts.groups("0"))
    try:
        duration = TypeAdapter(timedelta).validate_python(text.upper()) if text[0] in "Pp" else None
    except ValidationError:
        duration = None
    if duration is None or not timedelta(seconds=1) <= duration <= timedelta(days=364):
        raise ValueError("must be a time with its unit, such as 90s, 30m or 1h30m, from 1s to 364d")
    return duration
