"""What the client raises. Each message is a sentence that can be shown as it is."""


class Error(Exception):
    """The base of all the others. `status` is None if no answer came."""

    def __init__(
        self, message: str, *, status: int | None = None, request_id: str | None = None, retry_after: int | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.request_id = request_id
        self.retry_after = retry_after


class Invalid(Error):
    """The request, or the client's own settings, break a rule."""


class Unauthenticated(Error):
    """The credential is missing, wrong or expired."""


class Forbidden(Error):
    """The credential does not allow this."""


class NotFound(Error):
    """There is no such thing, or it is another account's."""


class Conflict(Error):
    """Something else got there first, or a name fits several things."""


class Unavailable(Error):
    """The plane is overloaded or partly down. The same request may succeed after `retry_after` seconds."""


class TimedOut(Error):
    """No answer came in the time allowed."""


class Unreachable(Error):
    """The connection could not be made, or broke."""


class CallFailed(Error):
    """The function itself answered with an error, which is `content`."""

    content = b""
