"""Reads one function's live state, and sends the API requests for a rollout's steps."""

from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any
from uuid import UUID

from fnplane import client
from fnplane.deploy.formatting import iso_duration
from fnplane.deploy.state import FunctionState, RolloutAnnotation, Specs, VersionState, Weights, canonical_specs
from fnplane.deploy.steps import version_label
from fnplane_contracts.api.deployments import GpuSpecFields, GpuSpecPatch
from fnplane_contracts.api.functions import FunctionDefinition
from fnplane_contracts.api.llm import llm_configs_of
from fnplane_contracts.base import ApiModel
from fnplane_contracts.routing import FunctionStatus
from fnplane_contracts.secrets import SecretData

_ANNOTATION = "fnplane/rollout"


def _to_json(value: ApiModel) -> dict[str, Any]:
    return value.model_dump(mode="json", exclude_none=True)


def _definition(version: client.Version) -> FunctionDefinition:
    return FunctionDefinition.model_validate(version.raw, extra="ignore").changed(annotations=None)


def _weights(weights_by_id: dict[str, int] | None) -> Weights:
    return {UUID(id): percent for id, percent in (weights_by_id or {}).items()}


def specs_of(deployment: client.Deployment) -> Specs:
    """Return a deployment's GPU specifications, normalised so that equivalent ones compare equal."""
    return canonical_specs([GpuSpecFields.model_validate(spec) for spec in deployment.raw["deploymentSpecifications"]])


def needed_versions(api: client.Client, function: client.Function) -> set[str]:
    """Return the ids of a function's versions that are deployed, or that a rollback would return to."""
    state = FunctionClient(api, function).observe()
    deployed = [version for version in state.versions.values() if version.status is not FunctionStatus.INACTIVE]
    ids = [id for it in deployed for id in (it.id, it.annotation.replaces, it.annotation.fallback)]
    return {str(id) for id in (*ids, *state.shares, *(id for id, percent in state.previous.items() if percent)) if id}


class FunctionClient:
    """Makes the API calls that a deploy or rollback needs for one function.

    The function does not have to be registered yet.
    """

    def __init__(self, api: client.Client, function: client.Function | None) -> None:
        self.api = api
        self.function_id = function.id if function else None
        self.versions = {UUID(it.id): it for it in function.versions} if function else {}

    def current_definition(self) -> FunctionDefinition | None:
        """Return the definition of the newest deployed version or, if none is deployed, of the newest version."""
        versions = sorted(self.versions.values(), key=lambda version: version.status != FunctionStatus.INACTIVE)
        return _definition(versions[-1]) if versions else None

    def observe(
        self, extra_ids: Iterable[UUID] = (), matches: Callable[[FunctionDefinition], bool] = lambda _: False
    ) -> FunctionState:
        """Read the function's current versions and traffic split (each version's share of calls).

        A function may have hundreds of versions, so only these are read in full:

        - the versions in `extra_ids`, and those whose definition `matches` returns true for;
        - the newest version, and every deployed version;
        - the versions in the current or the previous traffic split;
        - any version that one of the above replaced, or would fall back to if its rollout failed.
        """
        if not self.function_id:
            return FunctionState()
        self.versions = {UUID(version.id): version for version in self.api.function(self.function_id).versions}
        traffic = self.api.traffic(self.function_id)
        weights, previous = _weights(traffic.weights), _weights(traffic.previous)
        wanted_ids = {*extra_ids, *weights, *previous, next(reversed(self.versions))}
        selected = {
            id: self._read_version(id)
            for id, version in self.versions.items()
            if id in wanted_ids or version.status != FunctionStatus.INACTIVE or matches(_definition(version))
        }
        linked_ids = {
            id for version in selected.values() for id in (version.annotation.replaces, version.annotation.fallback)
        }
        versions = {
            id: selected.get(id) or self._read_version(id) for id in self.versions if id in selected or id in linked_ids
        }
        return FunctionState(UUID(self.function_id), versions, weights, previous)

    def _read_version(self, id: UUID) -> VersionState:
        version = self.describe(id)
        deployment = self.deployment(id) if version.status != FunctionStatus.INACTIVE else None
        return VersionState(
            id=id,
            definition=_definition(version),
            status=FunctionStatus(deployment.status) if deployment else FunctionStatus.INACTIVE,
            specs=specs_of(deployment) if deployment else [],
            instances=sum(it.status != "TERMINATING" for it in version.instances),
            is_kept_warm=bool(deployment and deployment.raw.get("warmUntil")),
            secret_names=frozenset(version.secrets),
            annotation=RolloutAnnotation.model_validate_json(
                (version.raw.get("annotations") or {}).get(_ANNOTATION, "{}")
            ),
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

    def register(self, definition: FunctionDefinition, secrets: SecretData, annotation: RolloutAnnotation) -> UUID:
        body = _to_json(definition) | {"annotations": {_ANNOTATION: annotation.model_dump_json(exclude_none=True)}}
        body["secrets"] = [{"name": name, "value": value} for name, value in secrets.items()]
        version = self.api.register(body, version_of=self.function_id)
        self.function_id, self.versions[UUID(version.id)] = version.function_id, version
        return UUID(version.id)

    def save_annotation(self, id: UUID, annotation: RolloutAnnotation) -> None:
        others = self.describe(id).raw.get("annotations") or {}
        annotations = others | {_ANNOTATION: annotation.model_dump_json(exclude_none=True)}
        self.api.update(self.versions[id], {"annotations": annotations})

    def update_settings(self, id: UUID, definition: FunctionDefinition) -> None:
        changes: dict[str, Any] = {"tags": definition.tags or []}
        if definition.rate_limit:
            changes["rateLimit"] = _to_json(definition.rate_limit)
        elif self.versions[id].raw.get("rateLimit"):
            self.api.request("DELETE", f"/v2/nvcf/ratelimit/{self._version_path(id)}")
        if configs := llm_configs_of(definition):
            changes["llmInvocationConfig"] = _to_json(config) if (config := definition.llm_invocation_config) else {}
            changes["modelUpdates"] = [
                {
                    "modelName": name,
                    "llmConfig": {
                        "routingMethod": config.routing_method or "",
                        "tokenRateLimit": config.token_rate_limit or "",
                    },
                }
                for name, config in configs.items()
            ]
        self.api.update(self.versions[id], changes)

    def deploy(self, id: UUID, specs: Specs, *, keep_image: bool) -> None:
        """Deploy a version. With `keep_image`, it runs the image that it last ran, even if its tag has moved.

        Raise `Conflict` if the version is already deployed, which means that someone else is deploying it at the same
        time. After a `Conflict`, the caller does not undo the steps that it has taken. An undo would remove the other
        person's deployment.
        """
        try:
            self.api.deploy(self.versions[id], *map(_to_json, specs), keep_image=keep_image)
        except client.Invalid as error:
            if (existing := self.deployment(id)) and existing.status != FunctionStatus.INACTIVE:
                raise client.Conflict(f"Somebody else has just deployed version {version_label(id)}.") from error
            raise

    def resize(self, id: UUID, specs: Specs) -> None:
        deployment = self.api.deployment(self.versions[id])
        for live, spec in zip(deployment.specifications, specs, strict=True):
            self.api.scale(deployment, live, _to_json(GpuSpecPatch.model_validate(_to_json(spec))))

    def split(self, weights: Weights) -> None:
        assert self.function_id
        self.api.split_traffic(self.function_id, {str(id): percent for id, percent in weights.items()})

    def undeploy(self, id: UUID, *, graceful: bool) -> None:
        if self.deployment(id):
            self.api.undeploy(self.versions[id], graceful=graceful)

    def keep_warm(self, id: UUID, duration: timedelta) -> None:
        """Have the control plane undeploy a version after `duration`."""
        self.api.request(
            "DELETE", f"/v2/nvcf/deployments/{self._version_path(id)}", params={"keepWarm": iso_duration(duration)}
        )

    def _version_path(self, id: UUID) -> str:
        return f"functions/{self.function_id}/versions/{id}"
