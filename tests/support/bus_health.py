"""Reads the health of a bus client."""

from fnplane_contracts.errors import Unavailable


def bus_error(bus):
    """Return the message of the error that the bus's health check raises, or "" if the bus is healthy."""
    try:
        bus.check()
    except Unavailable as error:
        return str(error)
    return ""
