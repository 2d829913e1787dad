"""The shapes of NVCF's JSON files: the API's request bodies, with the fields that `nvcf-cli` adds to them."""

from typing import Annotated, Any
from uuid import UUID

from pydantic import BeforeValidator, Field

from fnplane.deploy.shell_syntax import CommandRules
from fnplane.deploy.validation import ConfigError, as_error_of, validate_fields
from fnplane_contracts.api.deployments import NewDeployment, NewGpuSpec
from fnplane_contracts.api.function_requests import NewFunction
from fnplane_contracts.api.functions import DEFAULT_PORT, HealthProtocol, Port
from fnplane_contracts.base import ApiModel, Duration, Integer
from fnplane_contracts.definitions import without_blanks
from fnplane_contracts.workloads import Hardware

SPECIFICATIONS = "deploymentSpecifications"
DEPLOYMENT_FIELDS = (SPECIFICATIONS, "functionId", "versionId")


class _Party(ApiModel):
    nca_id: Annotated[str, Field(min_length=1)]
    client_id: str | None = None
    """Not used, as a function is always shared with a whole account."""


class _CliFields(ApiModel):
    """The fields of `nvcf-cli`'s function file that the API's request does not have."""

    authorized_parties: list[_Party] | None = None
    health_protocol: HealthProtocol | None = None
    health_port: Port | None = None
    health_timeout: Duration | None = None
    health_expected_status: Integer | None = None
    rate_limit_exempted: list[str] | None = None
    rate_limit_sync: bool | None = None
    logs_telemetry_id: UUID | None = None
    metrics_telemetry_id: UUID | None = None
    traces_telemetry_id: UUID | None = None


class _GpuSpecInFile(Hardware, NewGpuSpec):
    """A GPU specification. As in the API, the instance type decides the hardware, whatever the file says of it."""


def _id_or_none(value: object) -> UUID | None:
    """Parse an id. The files often hold a placeholder instead, which `nvcf-cli`'s options then override."""
    try:
        return UUID(str(value))
    except ValueError:
        return None


class DeploymentFile(NewDeployment):
    """A deployment request, with the ids that `nvcf-cli` puts into the request's URL."""

    deployment_specifications: Annotated[list[_GpuSpecInFile], Field(min_length=1, max_length=99)]  # type: ignore[assignment] # The model is frozen, so narrowing is safe.
    function_id: Annotated[UUID | None, BeforeValidator(_id_or_none)] = None
    version_id: Annotated[UUID | None, BeforeValidator(_id_or_none)] = None


def parse_function(fields: dict[str, Any]) -> tuple[NewFunction, list[str] | None]:
    """Return the request that a function file stands for, and the accounts that it shares the function with."""
    fields = with_checked_args(without_blanks(fields), is_task=False)
    own_names = {field.alias for field in _CliFields.model_fields.values()}
    own = validate_fields(_CliFields, {name: value for name, value in fields.items() if name in own_names})
    request = {name: value for name, value in fields.items() if name not in own_names and value is not None}
    given = own.model_dump(mode="json", exclude_none=True)

    def nest(name: str, flat_names: dict[str, str], defaults: dict[str, Any]) -> None:
        nested = {inner: given[flat] for flat, inner in flat_names.items() if flat in given}
        if nested and name in request:
            raise ConfigError((next(flat for flat in flat_names if flat in given),), f"cannot be given with {name}")
        if nested:
            request[name] = defaults | nested

    health = {
        "protocol": "gRPC" if request.get("inferenceUrl") == "/grpc" else "HTTP",
        "uri": request.get("healthUri", "/v2/health/ready"),
        "port": request.get("inferencePort", DEFAULT_PORT),
        "timeout": "PT10S",
        "expectedStatusCode": 200,
    }
    flat_health = {"healthProtocol": "protocol", "healthPort": "port", "healthTimeout": "timeout"}
    nest("health", flat_health | {"healthExpectedStatus": "expectedStatusCode"}, health)
    if isinstance(request.get("health"), dict):
        request["health"] = {name: health[name] for name in ("timeout", "expectedStatusCode")} | request["health"]
    nest("telemetries", {name: name for name in given if name.endswith("TelemetryId")}, {})
    rate = {"rateLimit": request.pop("rateLimit")} if isinstance(request.get("rateLimit"), str) else {}
    nest("rateLimit", {"rateLimitExempted": "exemptedNcaIds", "rateLimitSync": "syncCheck"}, rate)
    if rate:
        request.setdefault("rateLimit", rate)
    if isinstance(request.get("secrets"), list):
        request["secrets"] = [named_secret(secret) for secret in request["secrets"]]
    parties = None if own.authorized_parties is None else [party.nca_id for party in own.authorized_parties]
    return validate_fields(NewFunction, request), parties


def with_checked_args(fields: dict[str, Any], *, is_task: bool) -> dict[str, Any]:
    """Return a definition's fields with `containerArgs` on one line. Raise `ConfigError` if it needs a shell."""
    if not isinstance(args := fields.get("containerArgs"), str):
        return fields
    image = str(fields.get("containerImage") or "")
    rules = CommandRules.of(image, is_folder=bool(fields.get("bundle")) or (is_task and not image), is_task=is_task)
    with as_error_of("containerArgs"):
        return fields | {"containerArgs": rules.check_text(args)}


def named_secret(secret: object) -> object:
    """Convert `nvcf-cli`'s short form of a secret, `NAME=VALUE`, to the API's."""
    if isinstance(secret, str) and "=" in secret:
        return dict(zip(("name", "value"), secret.split("=", 1), strict=True))
    return secret
