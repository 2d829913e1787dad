"""Parses the durations and GPU requests that people write, in files and in the command's options.

Every command imports this module, so its libraries are imported only when they are used.
"""

import re
from contextlib import suppress
from datetime import timedelta

_MAX_DURATION = timedelta(days=99_999)
_GPU_WITH_COUNT = (
    re.compile(r"(?P<model>.+?)(?: *[:=*\u00d7] *| +[xX] *|(?<=\d)x|(?<=\d[A-Z])x|(?<=GB)x)(?P<count>\d{1,4})"),
    re.compile(r"(?P<count>\d{1,4}) *[xX*\u00d7] *(?P<model>.+)"),
)


def parse_duration(text: str) -> timedelta:
    """Parse a duration such as `90s`, `5 min`, `1.5h`, `1h30m` or `PT5M`. Raise `ValueError` if it is none."""
    text = text.strip()
    if months := re.match(r"P(?:\d+Y)?([\d.]*[1-9][\d.]*)M", text, re.IGNORECASE):
        raise ValueError(f"means {months[1]} months; write {months[1]}m for minutes, or give a number of days")
    with suppress(ValueError, OverflowError):
        if (duration := _parse(text)) is not None and timedelta(0) <= duration <= _MAX_DURATION:
            return duration
    raise ValueError("must be a time with its unit, such as 90s, 5 min, 1.5h, 1h30m or 7d")


def _parse(text: str) -> timedelta | None:
    if text.startswith(("P", "p")):
        from pydantic import TypeAdapter

        return TypeAdapter(timedelta).validate_python(text.upper())
    from pytimeparse.timeparse import timeparse

    seconds = None if ":" in text else timeparse(text)  # 1:30 could be minutes or hours.
    return None if seconds is None else timedelta(seconds=seconds)


def parse_gpu(text: str) -> tuple[str, int | None]:
    """Return the model and the count, if there is one, in `H100`, `H100:2`, `H100=2`, `H100 x 2` or `2xH100`."""
    match = next(filter(None, (pattern.fullmatch(text.strip()) for pattern in _GPU_WITH_COUNT)), None)
    model, count = (match["model"], int(match["count"])) if match else (text.strip(), None)
    if count == 0 or re.fullmatch(r"\d*|true|false|yes|no|none|.*[:=].*", model, re.IGNORECASE):
        raise ValueError("must be a GPU model, such as H100, or H100:2 for two of them, or CPU for none")
    return model, count
