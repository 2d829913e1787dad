"""The exceptions that say why a chart cannot be fetched or is invalid."""


class BadChart(Exception):
    """Raised for errors in a chart that stop its validation.

    They are returned as the validation's result, and do not fail the HTTP request.
    """

    def __init__(self, *faults: str) -> None:
        super().__init__(" ".join(faults))
        self.faults = list(faults)
