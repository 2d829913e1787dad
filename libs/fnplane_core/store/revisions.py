"""A row's revision: a random part, followed by that of the revision which it replaced.

A counter would start again after a delete, and let a stale writer through. Naming the one before lets a writer that
got no answer tell whether it won, even if the row has been written once more.
"""

import secrets

_OWN_CHARACTERS = 24


def after(previous: str = "") -> str:
    return secrets.token_hex(_OWN_CHARACTERS // 2) + previous[:_OWN_CHARACTERS]


def follows(revision: object, previous: object) -> bool:
    """Whether `revision` took the place of `previous`. Either is None where there is no row."""
    if not (isinstance(revision, str) and isinstance(previous, str) and previous):
        return False
    return revision[_OWN_CHARACTERS:] == previous[:_OWN_CHARACTERS]
