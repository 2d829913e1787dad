"""Refusals that a caller can act on. `service.problems` turns them into HTTP, and `clients.base` back again."""


class DomainError(Exception):
    """A refusal whose message is safe to show to the caller."""


class Invalid(DomainError):
    """The request breaks a rule."""


class Unauthenticated(DomainError):
    """The credential is missing, malformed or expired."""


class Forbidden(DomainError):
    """The credential does not allow this."""


class NotFound(DomainError):
    """There is no such thing, or it is another account's."""


class Conflict(DomainError):
    """Something else got there first."""


class PreconditionFailed(DomainError):
    """As `Invalid`, for the rules to which NVCF gives this status."""


class TooLarge(DomainError):
    """A body is past its limit."""


class HeadTooLarge(DomainError):
    """A request's target and headers are past their limit."""


class Retryable(DomainError):
    """The same request may succeed later."""

    def __init__(self, message: str, *, retry_after: int = 1) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class Overloaded(Retryable):
    """A queue or a rate is at its limit."""


class Unavailable(Retryable):
    """Something that this depends on does not answer."""


class TimedOut(Retryable):
    """The wait that the caller allowed is over."""


class Misconfigured(Exception):
    """An operator must change something. At start-up the message is printed as one line, without a trace."""
