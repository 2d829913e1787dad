"""The vault, which holds the few keys that must not be stored beside the data that they protect."""

from fnplane_core.vault.interface import Vault, VaultEntry, read_or_create

__all__ = ["Vault", "VaultEntry", "read_or_create"]
