"""The format of API keys, and the digests and references that stand in for them."""

import hashlib

KEY_PREFIX = "nvapi-"

FUNCTIONS_SERVICE = "nvidia-cloud-functions-ncp-service-id-aketm"
TASKS_SERVICE = "nvidia-cloud-tasks-ncp-service-id-nvcttasks"
EVENTS_SERVICE = "nvidia-cloud-events-ncp-service-id-ckozoh6f"
"""NVCF's ids of the services for which an API key can have a policy."""


def digest_of(key: str) -> str:
    """Return the SHA-256 digest under which an API key is stored and cached.

    A key holds 256 random bits, so a salt or a slow hash would add nothing.
    """
    return hashlib.sha256(key.encode()).hexdigest()


def reference_of(digest: str) -> str:
    """Return the identifier of an API key for use in data that others may read, such as a delegated token.

    It reveals neither the key nor its digest.
    """
    return digest_of(digest)


def mask_key(key: str) -> str:
    """Return a form of an API key that is safe to display, with only its last three characters."""
    return KEY_PREFIX + "*" * 10 + key[-3:]
