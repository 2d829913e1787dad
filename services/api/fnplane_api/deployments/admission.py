"""Whether a version can be deployed as asked. Free capacity is no part of it: that is placement's affair."""

from uuid import uuid4

from fnplane_api.deployments.model import GpuSpec, SpecFields
from fnplane_api.deployments.schemas import NewSpec
from fnplane_api.functions.model import Definition, FunctionType, Protocol
from fnplane_core.clients.icms import ClusterView
from fnplane_core.errors import Invalid
from fnplane_core.workloads import Hardware, find_instance_type


def require_runnable(definition: Definition) -> None:
    """NVCF's definitions can all be registered, but one is deployed only if all of it will be honoured."""
    unsupported = {
        "helmChart: charts": definition.helm_chart,
        "functionType: LLM functions": definition.function_type is FunctionType.LLM,
        "models: functions that download models": definition.models,
        "resources: functions that download resources": definition.resources,
        "health.protocol: gRPC functions": definition.health and definition.health.protocol is Protocol.GRPC,
    }
    for what, present in unsupported.items():
        if present:
            raise Invalid(f"{what} cannot be deployed by this version of fnplane.")


def admit(field: str, asked: NewSpec, clusters: list[ClusterView]) -> GpuSpec:
    if asked.configuration is not None or asked.helm_validation_policy is not None:
        raise Invalid(f"{field}: configuration and helmValidationPolicy are only for functions with a helmChart.")
    if not clusters:
        raise Invalid("No cluster is registered for this account.")
    if asked.backend and not (clusters := [it for it in clusters if it.cluster_group_name == asked.backend]):
        raise Invalid(f"{field}.backend: no cluster group of that name is open to this account.")
    if asked.clusters:
        if not set(asked.clusters) <= {cluster.cluster_name for cluster in clusters}:
            raise Invalid(f"{field}.clusters: not all of these are clusters open to this account.")
        clusters = [cluster for cluster in clusters if cluster.cluster_name in asked.clusters]
    gpus = [gpu for cluster in clusters for gpu in cluster.gpus]
    found = find_instance_type(gpus, asked.gpu, asked.instance_type)
    if found is None:
        offered = sorted({f"{kind.name} (gpu {gpu.name})" for gpu in gpus for kind in gpu.instance_types})
        raise Invalid(
            f"{field}: no cluster offers this gpu and instanceType. On offer: {', '.join(offered) or 'none'}."
        )
    gpu, instance_type = found
    return GpuSpec.of_request(
        SpecFields.of_request(asked, **{name: None for name, value in asked if value in ([], "")}),
        gpu_specification_id=uuid4(),
        gpu=gpu.name,
        instance_type=instance_type.name,
        **instance_type.model_dump(by_alias=False, include=set(Hardware.model_fields)),
    )
