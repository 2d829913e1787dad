"""Replaces the values of an instance's secrets with `***` in the instance's output."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import quote

MASK = b"***"
MIN_SECRET_BYTES = 4
"""The length of the shortest secret value that is masked in logs.

A shorter value, such as `1`, would also match ordinary text. Readers could then guess the value from where the masks
appear.
"""

_MAX_OLD_PATTERNS, _MAX_OLD_BYTES = 4000, 512 * 1024
_FEW_PATTERNS = 50

Span = tuple[int, int]


class SecretMasker:
    """Finds and masks an instance's secret values in text.

    When a secret is changed, its old value is still masked, because the instance may yet log it. The number of old
    values that are remembered is limited.
    """

    def __init__(self) -> None:
        self.values: list[Any] = []
        """The secret values to mask in the instance's output.

        The instance's current values come first. Its former values follow, from newest to oldest.
        """
        self.max_pattern_bytes = 0
        self._by_prefix: dict[bytes, set[bytes]] = {}
        self._count = 0

    def update(self, current: Iterable[Any]) -> None:
        """Set the secret values to mask in an instance's log.

        Values that were set earlier stay masked too, up to a limit on their number and total size.
        """
        current = list(current)
        values, patterns = [], set[bytes]()
        for value in current:
            if value not in values:
                values.append(value)
                patterns |= _patterns(value)
        max_patterns, bytes_left = len(patterns) + _MAX_OLD_PATTERNS, _MAX_OLD_BYTES
        for value in self.values:
            if (
                value not in current
                and len(patterns) < max_patterns
                and (bytes_left := bytes_left - len(json.dumps(value))) > 0
            ):
                values.append(value)
                patterns |= _patterns(value)
        self.values, self._count, self._by_prefix = values, len(patterns), {}
        self.max_pattern_bytes = max(map(len, patterns), default=0)
        for pattern in patterns:
            self._by_prefix.setdefault(pattern[:MIN_SECRET_BYTES], set()).add(pattern)

    def find_spans(self, text: bytes, *, cut_before: bool = False, cut_after: bool = False) -> list[Span]:
        """Return the byte ranges of the secrets in `text`, sorted and with overlapping ranges merged.

        `cut_before` and `cut_after` say that the text's start or end may be missing. A secret could have been cut in
        two there, so a partial match at that edge is returned as well.
        """
        spans = list(self._full_matches(text))
        if cut_before:
            spans += [(0, _overlap(pattern, text)) for pattern in self._all_patterns()]
        if cut_after:
            spans += [(len(text) - _overlap(text, pattern), len(text)) for pattern in self._all_patterns()]
        merged: list[Span] = []
        for start, end in sorted(spans):
            if merged and start <= merged[-1][1]:
                merged[-1] = merged[-1][0], max(end, merged[-1][1])
            elif start < end:
                merged.append((start, end))
        return merged

    def mask(self, excerpt: str) -> str:
        """Return a log excerpt with its secrets masked.

        The excerpt may begin or end in the middle of a secret. Such a part of a secret is masked too.
        """
        text = excerpt.encode(errors="replace")
        return mask_spans(text, self.find_spans(text, cut_before=True, cut_after=True))

    def _all_patterns(self) -> Iterator[bytes]:
        return (pattern for patterns in self._by_prefix.values() for pattern in patterns)

    def _full_matches(self, text: bytes) -> Iterator[Span]:
        prefixes: Iterable[bytes] = self._by_prefix
        if self._count > _FEW_PATTERNS:
            prefixes = self._by_prefix.keys() & {
                text[offset : offset + MIN_SECRET_BYTES] for offset in range(len(text))
            }
        for prefix in prefixes:
            for pattern in self._by_prefix[prefix]:
                end = 0
                while (offset := text.find(pattern, end)) >= 0:
                    yield offset, (end := offset + len(pattern))


def mask_spans(text: bytes, spans: list[Span]) -> str:
    """Replace each byte range in `spans` with the placeholder `MASK`, and return `text` decoded as UTF-8."""
    unmasked, start = [], 0
    for begin, end in spans:
        unmasked.append(text[start:begin])
        start = end
    return MASK.join([*unmasked, text[start:]]).decode(errors="replace")


def _overlap(first: bytes, second: bytes) -> int:
    """Return the length of the longest suffix of `first` that is a prefix of `second`.

    An overlap shorter than `MIN_SECRET_BYTES` counts as 0.
    """
    offset, view = max(0, len(first) - len(second)), memoryview(first)
    while len(second) >= MIN_SECRET_BYTES and (offset := first.find(second[:MIN_SECRET_BYTES], offset)) >= 0:
        if second.startswith(view[offset:]):
            return len(first) - offset
        offset += 1
    return 0


def _patterns(value: Any) -> set[bytes]:
    """Return the byte strings to search for in logs, in order to mask one secret value.

    The secret can be any JSON value. The result has the strings and numbers inside that value, and each line of a
    multi-line string, except those shorter than `MIN_SECRET_BYTES`. It has each of those in four forms: unchanged,
    escaped for JSON, escaped as by Python's `repr`, and escaped for a URL.
    """
    texts = {part.strip() for leaf in _leaves(value) for part in (leaf, *leaf.splitlines())}
    texts |= {text.partition(" ")[2] for text in texts if text.lower().startswith(("bearer ", "basic "))}
    patterns = set()
    for text in texts:
        if len(raw := text.encode(errors="replace")) >= MIN_SECRET_BYTES:
            quoted = (json.dumps(text), json.dumps(text, ensure_ascii=False), repr(text))
            escaped = (*(each[1:-1] for each in quoted), quote(raw, safe=""))
            patterns |= {raw, *(each.encode(errors="replace") for each in escaped)}
    return patterns


def _leaves(value: Any) -> Iterator[str]:
    """Yield every string and number in a JSON value.

    A string may itself contain JSON, as a cloud provider's key file does. Such a string is yielded whole, and so are
    the strings and numbers inside it.
    """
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
