"""Validates that a version can be deployed as requested.

Free capacity is not checked here. `icms` checks it later, when it chooses a cluster for each instance.
"""

from dataclasses import dataclass
from uuid import uuid4

from fnplane_api.registries.secret_sync import RegistrySecrets
from fnplane_api.versions.store import FunctionVersion
from fnplane_contracts.api.deployments import GpuSpec, GpuSpecFields, NewGpuSpec
from fnplane_contracts.api.functions import DEFAULT_PORT, FunctionDefinition
from fnplane_contracts.artifacts import check_artifacts
from fnplane_contracts.charts import Chart, host_of
from fnplane_contracts.clusters import ClusterView, require_offered_type
from fnplane_contracts.errors import Invalid
from fnplane_contracts.workloads import Hardware, Placement, canonical_registry, spans_nodes
from fnplane_core.service.chart_admission import ChartAdmission


def require_runnable(definition: FunctionDefinition) -> None:
    """Raise `Invalid` if a function's definition cannot be deployed.

    That is so if it has neither an image nor a Helm chart, or if its list of downloads (`models` and `resources`) is
    invalid. Registration accepts such a definition, because NVCF does. It is therefore refused here, at deployment.
    """
    if not (definition.container_image or definition.helm_chart):
        raise Invalid("containerImage: functions without an image cannot be deployed by this version of fnplane.")
    try:
        check_artifacts(definition.artifacts)
    except ValueError as error:
        raise Invalid(f"{error}.") from None


def admit(field: str, requested: NewGpuSpec, definition: FunctionDefinition, clusters: list[ClusterView]) -> GpuSpec:
    """Validate a requested GPU specification, and return it with an id and the hardware of its instance type.

    `field` is the specification's path in the request, for error messages.
    """
    if not definition.helm_chart and (
        requested.configuration is not None or requested.helm_validation_policy is not None
    ):
        raise Invalid(f"{field}: configuration and helmValidationPolicy are only for functions with a helmChart.")
    if requested.volumes and definition.helm_chart:
        raise Invalid(f"{field}.volumes: only containers have volumes. A chart declares its own.")
    if requested.volumes and definition.is_process:
        raise Invalid(f"{field}.volumes: only containers have volumes. A process sees its machine's files.")
    if spans_nodes(requested.instance_type or "") and not definition.helm_chart:
        raise Invalid(f"{field}.instanceType: a type that spans nodes is only for functions with a helmChart.")
    gpu, instance_type = require_offered_type(field, Placement.from_request(requested), clusters)
    return GpuSpec.from_request(
        GpuSpecFields.from_request(requested, **{name: None for name, value in requested if value in ([], "")}),
        gpu_specification_id=uuid4(),
        gpu=gpu.name,
        instance_type=instance_type.name,
        **instance_type.model_dump(by_alias=False, include=set(Hardware.model_fields)),
    )


@dataclass(frozen=True)
class ChartDeployAdmission:
    """Validates a function's Helm chart at deployment, because the chart's values are not known before then."""

    admission: ChartAdmission
    credentials: RegistrySecrets

    async def admit(self, version: FunctionVersion, specs: list[GpuSpec]) -> list[GpuSpec]:
        """Validate the Helm chart once for each GPU specification, using that specification's Helm values.

        Return the specifications, each with the registries that host the chart's images filled in. If the function has
        no chart, return them unchanged.
        """
        definition, account = version.definition, version.account
        if not (url := definition.helm_chart):
            return specs
        await self.credentials.publish(account, canonical_registry(host_of(url)))
        admitted: dict[str, Chart] = {}  # Specifications often have the same values, so validate each set once.
        result, port = [], definition.inference_port or DEFAULT_PORT
        for index, spec in enumerate(specs):
            chart = spec.chart(url, definition.helm_chart_service_name)
            if (key := chart.model_dump_json()) not in admitted:
                try:
                    admitted[key] = await self.admission.admit(account, chart, port)
                except Invalid as error:
                    raise Invalid(f"deploymentSpecifications[{index}]: {error}") from None
            result.append(spec.changed(image_registries=admitted[key].registries))
        return result
