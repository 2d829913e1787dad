"""Creates row revisions. A revision is a random string, followed by the random string of the one it replaced.

A counter would restart after a delete, and let a stale writer through. Including the previous revision lets a writer
that got no response tell whether it won, even if the row has been written once more since.
"""

import secrets

_RANDOM_CHARACTERS = 24


def next_revision(previous: str = "") -> str:
    """Return a new revision that replaces `previous`, or a row's first revision."""
    return secrets.token_hex(_RANDOM_CHARACTERS // 2) + previous[:_RANDOM_CHARACTERS]


def follows(revision: object, previous: object) -> bool:
    """Return whether `revision` directly replaced `previous`. Either may be None, meaning that there is no row."""
    if not (isinstance(revision, str) and isinstance(previous, str) and previous):
        return False
    return revision[_RANDOM_CHARACTERS:] == previous[:_RANDOM_CHARACTERS]
