"""Validates that a version can be deployed as requested. Free capacity is not checked here, but at placement."""

from uuid import uuid4

from fnplane_contracts.api.deployments import GpuSpec, GpuSpecFields, NewGpuSpec
from fnplane_contracts.api.functions import FunctionDefinition
from fnplane_contracts.artifacts import check_artifacts
from fnplane_contracts.clusters import ClusterView, require_offered_type
from fnplane_contracts.errors import Invalid
from fnplane_contracts.workloads import Hardware, Placement, spans_nodes


def require_runnable(definition: FunctionDefinition) -> None:
    """Raise `Invalid` if fnplane cannot run everything that the definition asks for.

    Any valid NVCF definition can be registered, so unsupported features are refused only at deployment.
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
