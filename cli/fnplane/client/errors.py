"""The errors that the client raises. Each message is a full sentence that can be shown to a user."""


class Error(Exception):
    """The base class of the client's errors.

    `status` is the HTTP status of the error response. It is None if the client found the error itself, such as a lost
    connection or a name that matches nothing.
    """

    def __init__(
        self, message: str, *, status: int | None = None, request_id: str | None = None, retry_after: int | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.request_id = request_id
        self.retry_after = retry_after

    def __str__(self) -> str:
        return f"{super().__str__()} (request id {self.request_id})" if self.request_id else super().__str__()


class Invalid(Error):
    """The request, or one of the client's settings, is invalid."""


class Unauthenticated(Error):
    """The credential is missing, wrong or expired."""


class Forbidden(Error):
    """The credential does not allow the request."""


class NotFound(Error):
    """The resource does not exist, or belongs to another account."""


class Conflict(Error):
    """The request conflicts with a resource's current state, or a name matches several resources.

    For example, an account with that id already exists, or another request has just changed the resource.
    """


class Unavailable(Error):
    """The control plane is overloaded or partly down, or a rate limit was reached.

    The request may succeed later. If the response said how many seconds to wait, `retry_after` holds that number.
    """


class TimedOut(Error):
    """No result arrived within the client's timeout, or the control plane responded with 504."""


class Unreachable(Error):
    """The connection could not be made, or was lost."""


class CallFailed(Error):
    """The function itself responded with an error, or with a redirect that cannot be followed.

    `content` is the body of its response.
    """

    content = b""
