"""The tokens that the control plane signs.

These are admin tokens, service tokens and assertions (tokens that grant one narrow right).
"""
