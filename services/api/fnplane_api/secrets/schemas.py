import json
from typing import Annotated, Any

from pydantic import AfterValidator, Field

from fnplane_api.functions.model import require_unique
from fnplane_core.clients.ess import MAX_SECRET_BYTES, SecretData
from fnplane_core.wire import Wire


def _has_content(value: Any) -> Any:
    if not (value.strip() if isinstance(value, str) else json.dumps(value, allow_nan=False)):
        raise ValueError("must not be blank")
    return value


class NamedSecret(Wire):
    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]*$", max_length=48)]
    value: Annotated[Any, AfterValidator(_has_content)] = Field(repr=False)


def as_data(secrets: list[NamedSecret]) -> SecretData:
    return {secret.name: secret.value for secret in secrets}


def _fit_together(secrets: list[NamedSecret]) -> list[NamedSecret]:
    require_unique("secrets", (secret.name for secret in secrets))
    if len(json.dumps(as_data(secrets), separators=(",", ":"), ensure_ascii=False).encode()) > MAX_SECRET_BYTES:
        raise ValueError(f"can hold {MAX_SECRET_BYTES} bytes of JSON together")
    return secrets


NamedSecrets = Annotated[list[NamedSecret], AfterValidator(_fit_together)]


class SecretsUpdate(Wire):
    secrets: Annotated[NamedSecrets, Field(min_length=1)]
