"""Detects changed secrets by comparing a salted scrypt hash, because the API never returns a secret's value."""

import hashlib
import json
import secrets

from fnplane_contracts.secrets import SecretData


def fingerprint(values: SecretData, salt: str | None = None) -> str | None:
    """Return `salt:hash` for a set of secrets, or None if there are no secrets."""
    if not values:
        return None
    salt = salt or secrets.token_hex(16)
    text = json.dumps(values, sort_keys=True)
    return f"{salt}:{hashlib.scrypt(text.encode(), salt=salt.encode(), n=2**14, r=8, p=5, dklen=16).hex()}"


def matches(values: SecretData, known: str | None) -> bool:
    """Return whether the secrets have the fingerprint `known`."""
    return fingerprint(values, known and known.partition(":")[0]) == known
