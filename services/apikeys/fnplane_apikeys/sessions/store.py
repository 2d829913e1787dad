"""The stored record of a console session."""

from fnplane_core.store import Record


class ConsoleSession(Record):
    """A live console session. The record expires when the session does."""

    table_name = "console_session"
    partition_key = ("user",)
    clustering_key = ("digest",)

    user: str
    """A hash that identifies the user or API key that signed in."""
    digest: str
    """The hash of the session's id."""
