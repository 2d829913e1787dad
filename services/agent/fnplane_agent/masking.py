"""Replacing the values of an instance's secrets in what it prints."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import quote

MASK = b"***"
SHORTEST = 4
"""A shorter value, such as `1` or `on`, would be found all over a log, and masking it would give it away."""

_MOST_OLD_PATTERNS, _MOST_OLD_BYTES = 4000, 512 * 1024
_FEW_PATTERNS = 50

Span = tuple[int, int]


class Masker:
    """Knows the present values and, up to a limit, those that they have replaced."""

    def __init__(self) -> None:
        self.values: list[Any] = []
        """The present ones first, then ever older ones."""
        self.longest = 0
        self._by_start: dict[bytes, set[bytes]] = {}
        self._count = 0

    def learn(self, present: Iterable[Any]) -> None:
        present = list(present)
        values, patterns = [], set[bytes]()
        for value in present:
            if value not in values:
                values.append(value)
                patterns |= _patterns(value)
        most_patterns, room = len(patterns) + _MOST_OLD_PATTERNS, _MOST_OLD_BYTES
        for value in self.values:
            if value not in present and len(patterns) < most_patterns and (room := room - len(json.dumps(value))) > 0:
                values.append(value)
                patterns |= _patterns(value)
        self.values, self._count, self._by_start = values, len(patterns), {}
        self.longest = max(map(len, patterns), default=0)
        for pattern in patterns:
            self._by_start.setdefault(pattern[:SHORTEST], set()).add(pattern)

    def spans(self, text: bytes, *, cut_before: bool = False, cut_after: bool = False) -> list[Span]:
        """Where the secrets are, in order and merged. At an end where the text was cut, a part of one counts too."""
        found = list(self._whole(text))
        if cut_before:
            found += [(0, _overlap(pattern, text)) for pattern in self._all()]
        if cut_after:
            found += [(len(text) - _overlap(text, pattern), len(text)) for pattern in self._all()]
        merged: list[Span] = []
        for start, end in sorted(found):
            if merged and start <= merged[-1][1]:
                merged[-1] = merged[-1][0], max(end, merged[-1][1])
            elif start < end:
                merged.append((start, end))
        return merged

    def mask(self, excerpt: str) -> str:
        """For a text that may have been cut at either end."""
        text = excerpt.encode(errors="replace")
        return masked(text, self.spans(text, cut_before=True, cut_after=True))

    def _all(self) -> Iterator[bytes]:
        return (pattern for patterns in self._by_start.values() for pattern in patterns)

    def _whole(self, text: bytes) -> Iterator[Span]:
        starts: Iterable[bytes] = self._by_start
        if self._count > _FEW_PATTERNS:
            starts = self._by_start.keys() & {text[at : at + SHORTEST] for at in range(len(text))}
        for start in starts:
            for pattern in self._by_start[start]:
                end = 0
                while (at := text.find(pattern, end)) >= 0:
                    yield at, (end := at + len(pattern))


def masked(text: bytes, spans: list[Span]) -> str:
    kept, start = [], 0
    for begin, end in spans:
        kept.append(text[start:begin])
        start = end
    return MASK.join([*kept, text[start:]]).decode(errors="replace")


def _overlap(first: bytes, second: bytes) -> int:
    """The length of the longest end of `first` with which `second` begins, or 0 if that is under `SHORTEST`."""
    at, view = max(0, len(first) - len(second)), memoryview(first)
    while len(second) >= SHORTEST and (at := first.find(second[:SHORTEST], at)) >= 0:
        if second.startswith(view[at:]):
            return len(first) - at
        at += 1
    return 0


def _patterns(value: Any) -> set[bytes]:
    """Each string and number in a value and each line of those, also as JSON, Python and URLs escape them."""
    texts = {part.strip() for leaf in _leaves(value) for part in (leaf, *leaf.splitlines())}
    texts |= {text.partition(" ")[2] for text in texts if text.lower().startswith(("bearer ", "basic "))}
    patterns = set()
    for text in texts:
        if len(raw := text.encode(errors="replace")) >= SHORTEST:
            quoted = (json.dumps(text), json.dumps(text, ensure_ascii=False), repr(text))
            escaped = (*(each[1:-1] for each in quoted), quote(raw, safe=""))
            patterns |= {raw, *(each.encode(errors="replace") for each in escaped)}
    return patterns


def _leaves(value: Any) -> Iterator[str]:
    """A string that holds a JSON object, such as a cloud's key file, counts both whole and by its leaves."""
    pending = [value]
    while pending:
        match pending.pop():
            case dict() as members:
                pending += members.values()
            case list() as items:
                pending += items
            case bool() | None:
                pass
            case leaf:
                yield (text := str(leaf))
                with suppress(ValueError, RecursionError):
                    pending += [json.loads(text)] if text.lstrip().startswith(("{", "[")) else []
