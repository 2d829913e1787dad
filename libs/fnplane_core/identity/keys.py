"""What every service needs to know about API keys."""

import hashlib

KEY_PREFIX = "nvapi-"

FUNCTIONS_SERVICE = "nvidia-cloud-functions-ncp-service-id-aketm"
TASKS_SERVICE = "nvidia-cloud-tasks-ncp-service-id-nvcttasks"
EVENTS_SERVICE = "nvidia-cloud-events-ncp-service-id-ckozoh6f"


def digest_of(key: str) -> str:
    """How a key is stored and referred to. A key holds 256 random bits, so a salt or a slow hash would add nothing."""
    return hashlib.sha256(key.encode()).hexdigest()


def reference_of(digest: str) -> str:
    """Names a key in what others may read, such as a delegated token. It reveals neither the key nor its digest."""
    return digest_of(digest)


def masked(key: str) -> str:
    return KEY_PREFIX + "*" * 10 + key[-3:]
