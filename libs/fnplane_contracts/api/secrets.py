"""The response that lists a function's secrets."""

from uuid import UUID

from fnplane_contracts.base import ApiModel


class SecretView(ApiModel):
    """One of a function's secrets. Its value is never returned."""

    name: str
    """The secret's name."""
    version_ids: list[UUID]
    """The deployed versions that have the secret or, if none is deployed, the version that served last.

    It is empty if the function keeps the secret only for a rollback.
    """
    is_variable: bool
    """Whether one of those versions has the secret as an environment variable, and not only in its secrets file."""


class SecretList(ApiModel):
    """A function's secrets."""

    secrets: list[SecretView]
    """The secrets, sorted by name."""
