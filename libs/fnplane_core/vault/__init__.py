"""The vault port: a home for the few keys that must not sit beside the data they protect."""

from fnplane_core.vault.port import Entry, Vault, read_or_create

__all__ = ["Entry", "Vault", "read_or_create"]
