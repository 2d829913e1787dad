"""Maps host names and URL paths to the service that owns them, for when one port serves all services."""

import re

SERVICE_BY_SUBDOMAIN = {
    "api-keys": "apikeys",
    "ess": "ess",
    "invocation": "invocation",
    "llm": "invocation",
    "reval": "reval",
    "sis": "icms",
    "tasks": "tasks",
    "vanity": "invocation",
}
_PATH_PATTERN_BY_SERVICE = {
    "apikeys": r"/v1/(admin|service-admin|keys|introspect|namespaces|services|oauth)\b|/\.well-known/",
    "ess": r"/v1/sys/",
    "icms": r"/v1/(accounts|si|nvca|agent)/",
    "reval": r"/v1/(validate|render)$",
    "tasks": r"/v1/nvct/",
    "ui": r"/ui(/|$)",
    "invocation": r"/v2/nvcf/(pexec|exec)/",
    "api": r"/v2/nvcf/|/internal/|/(v3/openapi|info|metrics|health|ready)$",
}
_PATHS = re.compile("|".join(f"(?P<{service}>{pattern})" for service, pattern in _PATH_PATTERN_BY_SERVICE.items()))


def service_for_path(path: str) -> str | None:
    """Return the service that owns a URL path, or None if the path is free for an invocation frontend to use."""
    match = _PATHS.match(path)
    return match.lastgroup if match else None
