from fnplane_core.store import Record


class ConsoleSession(Record):
    """A sign-in that has not ended. The row expires with it."""

    partition_key = ("user",)
    clustering_key = ("digest",)

    user: str
    """A hash of who signed in."""
    digest: str
    """The hash of the session's id."""
