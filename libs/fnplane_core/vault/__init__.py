"""The vault, which holds the few keys that must not be stored beside the data that they protect."""

from fnplane_core.vault.port import Entry, Vault, read_or_create

__all__ = ["Entry", "Vault", "read_or_create"]
