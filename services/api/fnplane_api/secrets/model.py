"""A function's record of its secrets, and the rules that keep a replaced value from coming back."""

import hashlib
import json
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, Self
from uuid import UUID

from pydantic import ConfigDict, Field

from fnplane_contracts.base import ExtensibleModel
from fnplane_contracts.secrets import MAX_SECRET_BYTES, SecretData, encoded_size

MAX_REPLACED = 2000
_MAX_VALUES_BYTES = 2 * MAX_SECRET_BYTES


def digest_of(name: str, value: Any) -> str:
    """Return the hash by which a secret's value is recognised. It is unsalted, so store it only encrypted."""
    return hashlib.sha256(json.dumps([name, value], sort_keys=True).encode()).hexdigest()[:20]


def differing_names(first: SecretData, second: SecretData) -> list[str]:
    """Return the names that only one of two sets of secrets has, or that have different values."""
    return [
        name
        for name in first | second
        if name not in first or name not in second or digest_of(name, first[name]) != digest_of(name, second[name])
    ]


@dataclass(frozen=True)
class SecretsPlan:
    """The secrets that a deploy results in."""

    values: SecretData = field(repr=False)
    """The secrets that the deployed version must have."""
    ignored: list[str]
    """The names whose offered value is not used, because it was replaced earlier."""
    missing: list[str]
    """The listed names that have no value."""
    identical: list[UUID] = field(default_factory=list)
    """The ids of the versions that have the deploy's code, and would run with these secrets."""


class SecretsRecord(ExtensibleModel):
    """A function's secrets. The record is stored in `ess`, and is changed by one conditional write."""

    model_config = ConfigDict(hide_input_in_errors=True)

    values: SecretData = Field(default_factory=dict, repr=False)
    """The current value of each secret, including those that only earlier versions use."""
    added: list[str] = Field(default_factory=list)
    """The names that were added by setting a secret, and not by a deploy. Every version gets them."""
    replaced: list[str] = Field(default_factory=list, repr=False)
    """The digests of the values that have been replaced or removed, oldest first."""
    fingerprints: list[str] = Field(default_factory=list, repr=False)
    """Release 0.1's hashes of whole sets of secrets that were replaced too often for `ess` to have kept them."""

    def is_replaced(self, name: str, value: Any) -> bool:
        return digest_of(name, value) in self.replaced

    def is_current(self, name: str, value: Any) -> bool:
        return name in self.values and digest_of(name, value) == digest_of(name, self.values[name])

    def unreplaced(self, secrets: SecretData) -> SecretData:
        return {name: value for name, value in secrets.items() if not self.is_replaced(name, value)}

    def new_names(self, secrets: SecretData) -> list[str]:
        """Return the names whose value in `secrets` is neither the current one nor one that has been replaced."""
        return [name for name, value in self.unreplaced(secrets).items() if not self.is_current(name, value)]

    def up_to_date(self, held: SecretData) -> SecretData:
        """Return a version's secrets with current values in place of replaced ones, and with every added name."""
        values = self.values | self.unreplaced(held)
        return {name: values[name] for name in (*held, *self.added) if name in values}

    def plan(self, offered: SecretData, listed: Collection[str]) -> SecretsPlan:
        values = self.up_to_date({name: self.values[name] for name in listed if name in self.values} | offered)
        ignored = [name for name, value in offered.items() if self.is_replaced(name, value)]
        return SecretsPlan(values, ignored, [name for name in dict.fromkeys(listed) if name not in values])

    def replacing(self, old: Iterable[tuple[str, Any]]) -> Self:
        """Return the record with these pairs of name and value marked as replaced, unless they are current.

        If there are too many, the first and the latest are remembered. An old file or shell tends to hold the first.
        """
        digests = dict.fromkeys(digest_of(name, value) for name, value in old if not self.is_current(name, value))
        half = MAX_REPLACED // 2
        later = [digest for digest in self.replaced[half:] if digest not in digests]
        replaced = list(dict.fromkeys([*self.replaced[:half], *later, *digests]))
        return self.changed(replaced=replaced[:half] + replaced[half:][-half:])

    def allowing(self, values: SecretData) -> Self:
        """Return the record in which these values do not count as replaced."""
        allowed = {digest_of(name, value) for name, value in values.items()}
        return self.changed(replaced=[digest for digest in self.replaced if digest not in allowed])

    def setting(self, values: SecretData, added: Iterable[str] = ()) -> Self:
        """Return the record with these values as the current ones, even if they were replaced earlier.

        If the record grows too large, it forgets the values that only earlier versions use, as they have copies.
        """
        names, current = list(dict.fromkeys([*self.added, *added])), self.values | values
        if encoded_size(current) > _MAX_VALUES_BYTES:
            current = {name: value for name, value in current.items() if name in values or name in names}
        displaced = [(name, self.values[name]) for name in values if name in self.values]
        return self.changed(values=current, added=names).allowing(values).replacing(displaced)

    def removing(self, name: str) -> Self:
        values = {other: value for other, value in self.values.items() if other != name}
        record = self.changed(values=values, added=[other for other in self.added if other != name])
        return record.replacing([(name, self.values[name])] if name in self.values else [])

    def committing(self, held: SecretData) -> Self:
        """Return the record after a version with these secrets has taken over all calls."""
        return self.setting(self.unreplaced(held))
