"""Noticing that secrets have changed, though the plane gives no value back. The hash is salted and slow."""

import hashlib
import json
import secrets

from fnplane_core.clients.ess import SecretData


def fingerprint(values: SecretData, salt: str | None = None) -> str | None:
    if not values:
        return None
    salt = salt or secrets.token_hex(16)
    text = json.dumps(values, sort_keys=True)
    return f"{salt}:{hashlib.scrypt(text.encode(), salt=salt.encode(), n=2**14, r=8, p=5, dklen=16).hex()}"


def matches(values: SecretData, known: str | None) -> bool:
    return fingerprint(values, known and known.partition(":")[0]) == known
