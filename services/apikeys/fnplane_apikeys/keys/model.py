"""The form of a key, the services that it can be for, and what its policies may grant."""

import base64
import hashlib
import re
import secrets
from contextlib import suppress
from datetime import timedelta
from typing import Any

from pydantic import ValidationError

from fnplane_core.clients.apikeys import Policy
from fnplane_core.errors import Forbidden, NotFound
from fnplane_core.identity import Principal, Resource, Scope
from fnplane_core.identity.keys import EVENTS_SERVICE, FUNCTIONS_SERVICE, KEY_PREFIX, TASKS_SERVICE
from fnplane_core.wire import Choice

SERVICES = {FUNCTIONS_SERVICE: "nvcf-api", TASKS_SERVICE: "nvct-api", EVENTS_SERVICE: "event-ledger"}
NAMESPACES = {"nvcf": FUNCTIONS_SERVICE, "nvct": TASKS_SERVICE}

MAX_KEYS_PER_OWNER = 8
MAX_LIFETIME = timedelta(days=365)
MAX_AUTHORIZATIONS_CHARS = 2048
KEPT_AFTER_EXPIRY = timedelta(days=2)

Authorizations = dict[str, Any]

_FORM = re.compile(rf"{KEY_PREFIX}([\w-]{{43}})([\w-]{{21}})", re.ASCII)


class Status(Choice):
    ACTIVE = "ACTIVE"
    SUSPENDED = "SUSPENDED"
    EXPIRED = "EXPIRED"


def audience_of(namespace: str) -> str:
    if namespace not in NAMESPACES:
        raise NotFound(f"The namespaces are {' and '.join(NAMESPACES)}.")
    return NAMESPACES[namespace]


def new_key() -> str:
    random = secrets.token_urlsafe(32)
    return KEY_PREFIX + random + _check_part(random)


def is_well_formed(key: str) -> bool:
    match = _FORM.fullmatch(key)
    return match is not None and match[2] == _check_part(match[1])


def _check_part(random: str) -> str:
    """Tells a mistyped key from a revoked one."""
    return base64.urlsafe_b64encode(hashlib.sha3_256(random.encode()).digest()).decode()[:21]


def policies_of(authorizations: Authorizations) -> list[Policy]:
    """As in NVCF, authorizations are kept as given, and a malformed part of them grants nothing."""
    policies = []
    for given in _objects(authorizations.get("policies")):
        resources = []
        for resource in _objects(given.get("resources")):
            with suppress(ValidationError):
                resources.append(Resource.model_validate(resource))
        with suppress(ValidationError):
            policies.append(Policy.model_validate(given | {"resources": resources}))
    return policies


def _objects(value: Any) -> list[dict[str, Any]]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []


def check_grant(maker: Principal, authorizations: Authorizations) -> None:
    """A key never holds more than the credential that made it."""
    asked = {scope for policy in policies_of(authorizations) for scope in policy.scopes}
    if Scope.RUN_PROCESS in asked:
        raise Forbidden(f"authorizations: only an admin token can hold the scope {Scope.RUN_PROCESS}.")
    if not maker.is_admin and (beyond := sorted(asked - maker.scopes)):
        raise Forbidden(f"authorizations: your own credential lacks the scopes {', '.join(beyond)}.")
