"""Translates a deployment's GPU specification to a workload, the description from which `icms` runs instances."""

from fnplane_api.versions.deployment import Deployment
from fnplane_api.versions.store import FunctionVersion, secrets_path
from fnplane_contracts.api.deployments import GpuSpec
from fnplane_contracts.api.functions import DEFAULT_PORT, HealthProtocol, as_path
from fnplane_contracts.fleet import WorkloadSpec
from fnplane_contracts.images import by_digest
from fnplane_contracts.launches import FunctionLaunch, HealthCheck, InstanceSettings
from fnplane_contracts.workloads import ScalingSettings


def workload_spec(
    version: FunctionVersion, deployment: Deployment, spec: GpuSpec, account_generation: int
) -> WorkloadSpec:
    """Return the workload (the description from which `icms` runs instances) for one GPU specification."""
    scaling = spec.changed(min_instances=deployment.min_instances_of(spec)).fields_of(ScalingSettings)
    return WorkloadSpec(
        **scaling,
        deployment_id=deployment.id,
        generation=deployment.generation,
        preferred_order=spec.preferred_order,
        autoscaling=spec.autoscaling_configuration,
        launch=_launch(version, spec, account_generation),
        placement=spec.placement,
        image_pins=version.image_pins,
        pins_per_cluster=deployment.pins_per_cluster,
    )


def _launch(version: FunctionVersion, spec: GpuSpec, account_generation: int) -> FunctionLaunch:
    definition, health = version.definition, version.definition.health
    assert health
    chart = spec.chart(definition.helm_chart, definition.helm_chart_service_name) if definition.helm_chart else None
    program = definition.launch_fields(version.account, chart)
    digest = next((pin.digest for pin in version.image_pins if pin.cluster_id is None), None)
    program["image"] = by_digest(program["image"], digest)
    return FunctionLaunch(
        **program,
        **spec.fields_of(InstanceSettings),
        account_generation=account_generation,
        function_id=version.function_id,
        id=version.id,
        port=definition.inference_port or DEFAULT_PORT,
        health=HealthCheck(
            uri=as_path(health.uri),
            port=health.port,
            timeout=health.timeout,
            expected_status=health.expected_status_code,
            grpc=health.protocol is HealthProtocol.GRPC,
        ),
        max_concurrency=spec.max_request_concurrency,
        isolates_packages=version.isolates_packages,
        secrets_path=secrets_path(version.function_id, version.id) if version.has_secrets_file else None,
        secrets_revision=version.secrets_revision,
        # The `icms` of release 0.1 may place an instance on an agent that sets no secret variables. It records no
        # revision, so starting at 1 has such an instance replaced.
        restart_revision=version.restart_revision + bool(definition.secret_environment),
        volumes=spec.volumes or [],
    )
