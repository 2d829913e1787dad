"""Reads one function's live state, and sends the API requests for a rollout's steps."""

from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any
from uuid import UUID

from fnplane import client
from fnplane.commands.options import iso
from fnplane.rollout.state import Function, Memo, Specs, Version, Weights, canonical
from fnplane.rollout.steps import short
from fnplane_api.deployments.model import SpecFields
from fnplane_api.deployments.schemas import SpecPatch
from fnplane_api.functions.llm import configs_of
from fnplane_api.functions.model import Definition
from fnplane_core.clients.api import FunctionStatus
from fnplane_core.clients.ess import SecretData
from fnplane_core.wire import Wire

_ANNOTATION = "fnplane/rollout"


def _json(value: Wire) -> dict[str, Any]:
    return value.model_dump(mode="json", exclude_none=True)


def _definition(version: client.Version) -> Definition:
    return Definition.model_validate(version.raw, extra="ignore").changed(annotations=None)


def _weights(given: dict[str, int] | None) -> Weights:
    return {UUID(id): percent for id, percent in (given or {}).items()}


def specs_of(deployment: client.Deployment) -> Specs:
    return canonical([SpecFields.model_validate(it) for it in deployment.raw["deploymentSpecifications"]])


class Remote:
    """The API calls that a rollout makes for one function, which may not be registered yet."""

    def __init__(self, api: client.Client, function: client.Function | None) -> None:
        self.api = api
        self.function_id = function.id if function else None
        self.versions = {UUID(it.id): it for it in function.versions} if function else {}

    def observe(self, also: Iterable[UUID] = (), like: Callable[[Definition], bool] = lambda _: False) -> Function:
        """Read the function's current state.

        A function may have hundreds of versions, so only these are read: those in `extra_ids`, those that `matches`
        accepts, the newest, those that are deployed or in the current or previous split, and those that any of them
        replaces or falls back to.
        """
        if not self.function_id:
            return Function()
        self.versions = {UUID(it.id): it for it in self.api.function(self.function_id).versions}
        traffic = self.api.traffic(self.function_id)
        weights, previous = _weights(traffic.weights), _weights(traffic.previous)
        named = {*also, *weights, *previous, next(reversed(self.versions))}
        found = {
            id: self._read(id)
            for id, it in self.versions.items()
            if id in named or it.status != FunctionStatus.INACTIVE or like(_definition(it))
        }
        near = {id for it in found.values() for id in (it.memo.replaces, it.memo.fallback)}
        versions = {id: found.get(id) or self._read(id) for id in self.versions if id in found or id in near}
        return Function(UUID(self.function_id), versions, weights, previous)

    def _read(self, id: UUID) -> Version:
        version = self.describe(id)
        deployment = self.deployment(id) if version.status != FunctionStatus.INACTIVE else None
        return Version(
            id=id,
            definition=_definition(version),
            status=FunctionStatus(deployment.status) if deployment else FunctionStatus.INACTIVE,
            specs=specs_of(deployment) if deployment else [],
            instances=sum(it.status != "TERMINATING" for it in version.instances),
            is_kept_warm=bool(deployment and deployment.raw.get("warmUntil")),
            secret_names=frozenset(version.secrets),
            memo=Memo.model_validate_json((version.raw.get("annotations") or {}).get(_ANNOTATION, "{}")),
        )

    def describe(self, id: UUID) -> client.Version:
        self.versions[id] = version = self.api.describe(self.versions[id])
        if version.raw.get("activeInstances") is None:
            raise client.Forbidden("A rollout needs the scope list_functions_details, and a function of your own.")
        return version

    def deployment(self, id: UUID) -> client.Deployment | None:
        try:
            return self.api.deployment(self.versions[id])
        except client.NotFound:
            return None

    def register(self, definition: Definition, secrets: SecretData, memo: Memo) -> UUID:
        body = _json(definition) | {"annotations": {_ANNOTATION: memo.model_dump_json(exclude_none=True)}}
        body["secrets"] = [{"name": name, "value": value} for name, value in secrets.items()]
        version = self.api.register(body, version_of=self.function_id)
        self.function_id, self.versions[UUID(version.id)] = version.function_id, version
        return UUID(version.id)

    def remember(self, id: UUID, memo: Memo) -> None:
        others = self.describe(id).raw.get("annotations") or {}
        annotations = others | {_ANNOTATION: memo.model_dump_json(exclude_none=True)}
        self.api.update(self.versions[id], {"annotations": annotations})

    def amend(self, id: UUID, definition: Definition) -> None:
        changes: dict[str, Any] = {"tags": definition.tags or []}
        if definition.rate_limit:
            changes["rateLimit"] = _json(definition.rate_limit)
        elif self.versions[id].raw.get("rateLimit"):
            self.api.request("DELETE", f"/v2/nvcf/ratelimit/{self._ids(id)}")
        if configs := configs_of(definition):
            changes["llmInvocationConfig"] = _json(it) if (it := definition.llm_invocation_config) else {}
            changes["modelUpdates"] = [
                {
                    "modelName": name,
                    "llmConfig": {
                        "routingMethod": it.routing_method or "",
                        "tokenRateLimit": it.token_rate_limit or "",
                    },
                }
                for name, it in configs.items()
            ]
        self.api.update(self.versions[id], changes)

    def deploy(self, id: UUID, specs: Specs) -> None:
        """Deploy a version.

        Raise `Conflict` if it is already deployed. That deployment belongs to another rollout, which this one must not
        undo.
        """
        try:
            self.api.deploy(self.versions[id], *map(_json, specs))
        except client.Invalid as error:
            if (theirs := self.deployment(id)) and theirs.status != FunctionStatus.INACTIVE:
                raise client.Conflict(f"Somebody else has just deployed version {short(id)}.") from error
            raise

    def resize(self, id: UUID, specs: Specs) -> None:
        deployment = self.api.deployment(self.versions[id])
        for live, spec in zip(deployment.specifications, specs, strict=True):
            self.api.scale(deployment, live, _json(SpecPatch.model_validate(_json(spec))))

    def split(self, weights: Weights) -> None:
        assert self.function_id
        self.api.split_traffic(self.function_id, {str(id): percent for id, percent in weights.items()})

    def undeploy(self, id: UUID, *, graceful: bool) -> None:
        if self.deployment(id):
            self.api.undeploy(self.versions[id], graceful=graceful)

    def keep_warm(self, id: UUID, duration: timedelta) -> None:
        self.api.request("DELETE", f"/v2/nvcf/deployments/{self._ids(id)}", params={"keepWarm": iso(duration)})

    def _ids(self, id: UUID) -> str:
        return f"functions/{self.function_id}/versions/{id}"
