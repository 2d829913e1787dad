"""An account's usage: calls, tokens and GPU time."""
