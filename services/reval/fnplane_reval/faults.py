"""What is wrong with a chart."""


class BadChart(Exception):
    """Faults that end a review. They are its verdict, and not an error of the request."""

    def __init__(self, *faults: str) -> None:
        super().__init__(" ".join(faults))
        self.faults = list(faults)
