"""The format of API keys, and the two hashes that are used in place of a key.

The digest is a hash of the key, under which the key is stored and cached. The reference is a hash of the digest. It
identifies the key in data that others may read, such as a token's claims.
"""

import hashlib

KEY_PREFIX = "nvapi-"

# An API key has a separate policy (a set of permissions) for each service that it may use.
FUNCTIONS_SERVICE = "nvidia-cloud-functions-ncp-service-id-aketm"
"""The id by which NVCF names its functions service in an API key's policies."""
TASKS_SERVICE = "nvidia-cloud-tasks-ncp-service-id-nvcttasks"
"""The id by which NVCF names its tasks service in an API key's policies."""
EVENTS_SERVICE = "nvidia-cloud-events-ncp-service-id-ckozoh6f"
"""The id by which NVCF names its events service in an API key's policies."""


def digest_of(key: str) -> str:
    """Return the SHA-256 digest under which an API key is stored and cached.

    A key holds 256 random bits, so a salt or a slow hash would add nothing.
    """
    return hashlib.sha256(key.encode()).hexdigest()


def reference_of(digest: str) -> str:
    """Return an API key's reference: an identifier of the key that is safe to show to others.

    `digest` is the hash under which the key is stored. The reference is a hash of that digest, so it reveals neither
    the key nor the digest. It appears, for example, in a token that was obtained with the key.
    """
    return digest_of(digest)


def mask_key(key: str) -> str:
    """Return a form of an API key that is safe to display, with only its last three characters."""
    return KEY_PREFIX + "*" * 10 + key[-3:]
