"""The exceptions that say why a chart cannot be fetched or is invalid."""


class InvalidChart(Exception):
    """Raised for errors in a chart that stop its validation.

    They are returned as the validation's result, and do not fail the HTTP request.
    """

    def __init__(self, *errors: str) -> None:
        super().__init__(" ".join(errors))
        self.errors = list(errors)


class FetchError(Exception):
    """Raised when a chart or an image cannot be fetched.

    The message is a full sentence for the user. It names at most the host, because the rest of a URL may be secret.
    """
