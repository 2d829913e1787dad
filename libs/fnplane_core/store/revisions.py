"""Creates row revisions, the values by which a conditional write detects that a row has changed.

A revision has two parts: a new random string, and the random string of the revision that it replaced.

The first part is random rather than a counter, because a counter would restart when a row is deleted and created again.
A writer that had read the old row could then match the new row's revision, and overwrite it.

The second part helps a writer that got no response to its write. If it finds its own random string in either part of
the row's revision, its write applied. This works even if someone else has written the row once since.
"""

import secrets

_RANDOM_CHARACTERS = 24


def next_revision(previous: str = "") -> str:
    """Return the revision for a row's next write. `previous` is its current revision, or empty for a new row."""
    return secrets.token_hex(_RANDOM_CHARACTERS // 2) + previous[:_RANDOM_CHARACTERS]


def follows(revision: object, previous: object) -> bool:
    """Return whether a row went from the revision `previous` to `revision` in a single write.

    Either may be None, meaning that there is no row. The result is then False.
    """
    if not (isinstance(revision, str) and isinstance(previous, str) and previous):
        return False
    return revision[_RANDOM_CHARACTERS:] == previous[:_RANDOM_CHARACTERS]
