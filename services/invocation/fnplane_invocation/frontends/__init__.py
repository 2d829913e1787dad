"""The frontends, each of which accepts calls in one protocol and submits them to the call pipeline."""
