"""The errors that a caller can act on.

A service converts each of these exceptions to an HTTP status, and a client converts the status back to the exception.
"""


class DomainError(Exception):
    """The base class of errors whose message is safe to show to the caller."""


class Invalid(DomainError):
    """The request breaks a validation rule (HTTP 400)."""


class Unauthenticated(DomainError):
    """The credential is missing, malformed or expired (HTTP 401)."""


class Forbidden(DomainError):
    """The credential does not allow the request (HTTP 403)."""


class NotFound(DomainError):
    """The resource does not exist, or belongs to another account (HTTP 404)."""


class Conflict(DomainError):
    """The request conflicts with the current state, as when another request changed it first (HTTP 409)."""


class PreconditionFailed(DomainError):
    """The request is invalid (HTTP 412). This is used instead of `Invalid` only where NVCF responds with 412."""


class TooLarge(DomainError):
    """A body exceeds its size limit (HTTP 413)."""


class HeadersTooLarge(DomainError):
    """A request's URL and headers exceed their size limit (HTTP 431)."""


class Retryable(DomainError):
    """The base class of temporary errors: the same request may succeed later. `retry_after` is in seconds."""

    def __init__(self, message: str, *, retry_after: int = 1) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class Overloaded(Retryable):
    """A queue is full, or a rate limit has been reached (HTTP 429)."""


class Unavailable(Retryable):
    """A backend or service that the request depends on is not responding (HTTP 503)."""


class TimedOut(Retryable):
    """The time that the caller was willing to wait has passed (HTTP 504)."""


class Misconfigured(Exception):
    """The configuration is wrong, and an administrator must fix it.

    If this is raised at start-up, its message is printed without a traceback.
    """
