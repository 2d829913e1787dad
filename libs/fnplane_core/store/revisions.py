"""Creates row revisions, the values by which a conditional write detects that a row has changed.

A revision has two parts: a new random string, and the random string of the revision that it replaced.

A counter would not do. It would restart when a row is deleted and created again, so a writer with an outdated copy
could match it. The second part helps a writer whose write got no response: the writer can recognize that its write
applied, even if someone else has written the row once since.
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
