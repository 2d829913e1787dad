"""Reports an account's usage: calls, LLM tokens and GPU time."""
