"""The exceptions that say why a chart cannot be fetched or is invalid."""


class InvalidChart(Exception):
    """Raised when a chart has errors that keep its validation from continuing.

    The HTTP request still succeeds, and its response lists these errors as the result of the validation.
    """

    def __init__(self, *errors: str) -> None:
        super().__init__(" ".join(errors))
        self.errors = list(errors)


class FetchError(Exception):
    """Raised when a chart or an image cannot be fetched.

    The message is a full sentence for the user. It names at most the host, because the rest of a URL may be secret.
    """


class HostUnavailable(FetchError):
    """Raised when a host is unreachable, overloaded or failing, so that trying again later may succeed."""


class NoSuchManifest(FetchError):
    """Raised when a registry answers that it has no such repository or tag."""
