"""Detects whether the secrets that a deploy supplies differ from those with which a version was created.

The API never returns a secret's value. So a deploy stores a salted scrypt hash of the secrets, and the next deploy
compares against that hash. A value that is changed in another way, as by `fnplane secret set`, does not change the
hash.
"""

import hashlib
import json
import secrets

from fnplane_contracts.secrets import SecretData


def fingerprint(values: SecretData, salt: str | None = None) -> str | None:
    """Return a salted hash of a set of secrets, as `salt:hash`, or None if there are no secrets.

    If `salt` is not given, a random one is generated.
    """
    if not values:
        return None
    salt = salt or secrets.token_hex(16)
    text = json.dumps(values, sort_keys=True)
    return f"{salt}:{hashlib.scrypt(text.encode(), salt=salt.encode(), n=2**14, r=8, p=5, dklen=16).hex()}"


def matches(values: SecretData, known: str | None) -> bool:
    """Return whether a function's secrets, `values`, have the salted hash `known`.

    `known` is a `salt:hash` string that `fingerprint` returned earlier.
    """
    return fingerprint(values, known and known.partition(":")[0]) == known
