"""The format of an API key, the services that a key can be used with, and what its policies may grant."""

import base64
import hashlib
import re
import secrets
from contextlib import suppress
from datetime import timedelta
from typing import Any

from pydantic import ValidationError

from fnplane_contracts.apikeys import KeyPolicy, KeyResource
from fnplane_contracts.enums import CaseInsensitiveEnum
from fnplane_contracts.errors import Forbidden, NotFound
from fnplane_contracts.scopes import Scope
from fnplane_core.identity import Principal
from fnplane_core.identity.keys import EVENTS_SERVICE, FUNCTIONS_SERVICE, KEY_PREFIX, TASKS_SERVICE

SERVICES = {FUNCTIONS_SERVICE: "nvcf-api", TASKS_SERVICE: "nvct-api", EVENTS_SERVICE: "event-ledger"}
NAMESPACES = {"nvcf": FUNCTIONS_SERVICE, "nvct": TASKS_SERVICE}

MAX_KEYS_PER_OWNER = 8
MAX_LIFETIME = timedelta(days=365)
MAX_AUTHORIZATIONS_CHARS = 2048
RETENTION_AFTER_EXPIRY = timedelta(days=2)

Authorizations = dict[str, Any]

_KEY_FORMAT = re.compile(rf"{KEY_PREFIX}([\w-]{{43}})([\w-]{{21}})", re.ASCII)


class KeyStatus(CaseInsensitiveEnum):
    """The status of an API key or of its owner."""

    ACTIVE = "ACTIVE"
    SUSPENDED = "SUSPENDED"
    EXPIRED = "EXPIRED"


def audience_of(namespace: str) -> str:
    """Return the id by which API keys refer to the API that `namespace` names.

    `namespace` is `nvcf` for the functions API, or `nvct` for the tasks API. Raise NotFound for any other value.
    """
    if namespace not in NAMESPACES:
        raise NotFound(f"The namespaces are {' and '.join(NAMESPACES)}.")
    return NAMESPACES[namespace]


def new_key() -> str:
    """Return a new API key: the prefix `nvapi-`, a random part and a checksum."""
    random_part = secrets.token_urlsafe(32)
    return KEY_PREFIX + random_part + _checksum(random_part)


def is_well_formed(key: str) -> bool:
    """Return whether a string has the format of an API key and a correct checksum."""
    match = _KEY_FORMAT.fullmatch(key)
    return match is not None and match[2] == _checksum(match[1])


def _checksum(random_part: str) -> str:
    """Return the checksum of an API key's random part.

    The checksum is included in the key. A mistyped key can therefore be recognized as malformed, instead of being
    mistaken for a revoked key.
    """
    return base64.urlsafe_b64encode(hashlib.sha3_256(random_part.encode()).digest()).decode()[:21]


def policies_of(authorizations: Authorizations) -> list[KeyPolicy]:
    """Return the well-formed policies in an API key's `authorizations`, the JSON object that lists its permissions.

    A policy grants some scopes on some resources of one service. As in NVCF, the object is stored as the user sent it,
    so it may be malformed. A malformed policy or resource is skipped here, and grants nothing.
    """
    policies = []
    for raw_policy in _dicts_in(authorizations.get("policies")):
        resources = []
        for resource in _dicts_in(raw_policy.get("resources")):
            with suppress(ValidationError):
                resources.append(KeyResource.model_validate(resource))
        with suppress(ValidationError):
            policies.append(KeyPolicy.model_validate(raw_policy | {"resources": resources}))
    return policies


def _dicts_in(value: Any) -> list[dict[str, Any]]:
    """Return the JSON objects in `value`, or an empty list if `value` is not a list."""
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def check_grant(creator: Principal, authorizations: Authorizations) -> None:
    """Raise Forbidden if `authorizations` would give an API key a scope that the key's creator may not grant.

    A creator who is not an admin can grant only the scopes that they hold. Nobody can grant `run_process`, the scope
    for running a function as a plain process instead of a container.
    """
    requested = {scope for policy in policies_of(authorizations) for scope in policy.scopes}
    if Scope.RUN_PROCESS in requested:
        raise Forbidden(f"authorizations: only an admin token can hold the scope {Scope.RUN_PROCESS}.")
    if not creator.is_admin and (missing := sorted(requested - creator.scopes)):
        raise Forbidden(f"authorizations: your own credential lacks the scopes {', '.join(missing)}.")
