"""The programs of the functions that the drill calls. Each answers a call with the call's id."""
