"""The chart validation rules 7 to 19, as numbered in docs/reference/chart-validation.md.

Each error message names the object and the field, and says how to fix it.
"""

from collections.abc import Iterator
from typing import Any

from fnplane_contracts.chart_validation import ValidationPolicy
from fnplane_reval.kube_models import Capabilities, Container, PodSpec, SecurityContext, SeLinuxOptions
from fnplane_reval.objects import DecodedObject

Violation = tuple[int | None, str]
"""A broken chart validation rule, as a pair of the rule's number and an error message.

The number is used to drop the error if that rule is optional and switched off. For a rule that is always enforced, the
number is None.
"""

_ALLOWED_TYPES = {
    *(f"core/v1.{it}" for it in ("Pod", "Service", "ConfigMap", "Secret", "PersistentVolumeClaim", "ServiceAccount")),
    *(f"apps/v1.{it}" for it in ("Deployment", "ReplicaSet", "StatefulSet")),
    *(f"batch/v1.{it}" for it in ("Job", "CronJob")),
    *(f"rbac.authorization.k8s.io/v1.{it}" for it in ("Role", "RoleBinding")),
}
_ALLOWED_VOLUMES = ("emptyDir", "configMap", "secret", "persistentVolumeClaim")
_ALLOWED_PROFILES = ("RuntimeDefault", "Localhost")
_SE_LINUX_TYPES = ("container_t", "container_init_t", "container_kvm_t", "container_engine_t")


def unsupported_types(objects: list[DecodedObject], policy: ValidationPolicy) -> list[str]:
    """Check that the validation policy allows the type of each of a chart's Kubernetes objects.

    Return an empty list if it does. Otherwise return a list with one error message, which names all the rejected
    objects.
    """
    allowed = _ALLOWED_TYPES.union(map(str, policy.allowed_extra_kubernetes_types))
    unsupported = sorted(f"{obj.type[:256]} ({obj.title})" for obj in objects if obj.type not in allowed)
    fix = "Remove these objects, or list their types in helmValidationPolicy.extraKubernetesTypes."
    return [f"unsupported types: {', '.join(unsupported)}. {fix}"] if unsupported else []


def object_errors(objects: list[DecodedObject], extra_rules: frozenset[int]) -> Iterator[str]:
    """Yield an error for each violation, by a pod or a Service, of a mandatory rule or one of the `extra_rules`."""
    for obj in objects:
        for rule, message in _pod_violations(obj.pod.spec) if obj.pod else ():
            if rule is None or rule in extra_rules:
                yield f"{obj.title}: {obj.pod_field}.{message}"
        if obj.service and obj.service.type not in ("", "ClusterIP"):
            yield f"{obj.title}: spec.type is {obj.service.type[:64]}. Set it to ClusterIP."
        if obj.service and obj.service.external_ips:
            yield f"{obj.title}: spec.externalIPs would take traffic that is meant for others. Remove it."


def entry_service_errors(objects: list[DecodedObject], name: str, port: int, *, waived: bool) -> Iterator[str]:
    """Yield errors unless the chart has the Service `name`, and that Service's `port` leads to a container's port.

    This is the Service that receives the function's calls. Set `waived` if the chart is allowed to have custom
    resources, which may create the Service or its pods after installation. The only error is then a Service that exists
    but lacks `port`.
    """
    services = {item.header.metadata.name: item.service for item in objects if item.service}
    if (service := services.get(name)) is None:
        if not waived:
            yield (
                f"helmChartServiceName: the chart has no Service {name}. "
                f"Add it, or name one that it has: {', '.join(sorted(services))[:500] or 'it has none'}."
            )
    elif (entry := next((item for item in service.ports if item.port == port), None)) is None:
        yield f"Service {name}: spec.ports has no port {port}. Add it, or change the function's inferencePort."
    elif not waived:
        target = entry.target_port or port
        pods = [item.pod.spec for item in objects if item.pod and item.is_selected_by(service.selector)]
        ports = (item for pod in pods for _, container in pod.all_containers() for item in container.ports)
        if not pods:
            yield f"Service {name}: spec.selector matches no pod of the chart. Make it match a pod template's labels."
        elif not any(target in (item.name, item.container_port) for item in ports):
            yield (
                f"Service {name}: spec.ports[{port}].targetPort is {str(target)[:64]}, which no pod that it selects "
                "declares. Add it to a container's ports."
            )


def _pod_violations(pod: PodSpec) -> Iterator[Violation]:
    forbidden_flags = {
        "hostIPC": pod.host_ipc,
        "hostNetwork": pod.host_network,
        "hostPID": pod.host_pid,
        "automountServiceAccountToken": pod.automount_service_account_token,
    }
    yield from (
        (None, f"{field} is true. Remove it, or set it to false.") for field, is_on in forbidden_flags.items() if is_on
    )
    for volume in pod.volumes:
        field = f"volumes[{volume.name[:64]}]"
        for kind in _disallowed_fields(volume.model_extra or {}, _ALLOWED_VOLUMES):
            yield None, f"{field}.{kind} is not allowed. Use {', '.join(_ALLOWED_VOLUMES)} or projected."
        for source in volume.projected.sources if volume.projected else ():
            for kind in _disallowed_fields(source, ("configMap", "secret")):
                yield None, f"{field}.projected.sources has {kind}. Project only configMap and secret."
    for field, container in pod.all_containers():
        yield from ((rule, f"{field}.{message}") for rule, message in _container_violations(container, pod))


def _disallowed_fields(fields: dict[str, Any], allowed: tuple[str, ...]) -> list[str]:
    return [field[:64] for field, value in fields.items() if value is not None and field not in allowed]


def _container_violations(container: Container, pod: PodSpec) -> Iterator[Violation]:
    if not container.image.strip():
        yield 8, "image is missing. Name an image."
    for port in container.ports:
        if port.host_port:
            yield None, f"ports[{port.container_port}].hostPort is set. Remove it."
    context = container.security_context or SecurityContext()
    for rule, message in (
        *_privilege_violations(context),
        *_identity_violations(context, pod.security_context or SecurityContext()),
    ):
        yield rule, f"securityContext.{message}"


def _privilege_violations(context: SecurityContext) -> Iterator[Violation]:
    capabilities = context.capabilities or Capabilities()
    if "ALL" not in capabilities.drop:
        yield 11, "capabilities.drop lacks ALL. Add it."
    if set(capabilities.add) - {"NET_BIND_SERVICE"}:
        yield 11, "capabilities.add has more than NET_BIND_SERVICE. Remove the rest."
    if context.privileged:
        yield None, "privileged is true. Remove it, or set it to false."
    if context.allow_privilege_escalation:
        yield 12, "allowPrivilegeEscalation is true. Set it to false."
    if context.proc_mount != "Default":
        yield 12, "procMount is not Default. Remove it."
    if not context.read_only_root_filesystem:
        yield 12, "readOnlyRootFilesystem is not true. Set it to true."


def _identity_violations(context: SecurityContext, pod: SecurityContext) -> Iterator[Violation]:
    """Yield a container's violations of the rules on its Unix user, and on its seccomp, AppArmor and SELinux settings.

    `context` is the container's security context, and `pod` is its pod's. A field that the container does not set is
    taken from the pod.
    """
    effective = pod.changed(**{field: value for field, value in context if value is not None})
    if not effective.run_as_non_root:
        yield 13, "runAsNonRoot is not true. Set it to true, here or on the pod."
    if effective.run_as_user == 0:
        yield 13, "runAsUser is 0, here or on the pod. Choose another user."
    if not effective.seccomp_profile or effective.seccomp_profile.type not in _ALLOWED_PROFILES:
        yield 14, "seccompProfile.type is not RuntimeDefault or Localhost. Set it to one, here or on the pod."
    if effective.app_armor_profile and effective.app_armor_profile.type not in ("", *_ALLOWED_PROFILES):
        yield 14, "appArmorProfile.type is not RuntimeDefault or Localhost, here or on the pod. Remove it."
    se_linux = effective.se_linux_options or SeLinuxOptions()
    if se_linux.user or se_linux.role:
        yield 15, "seLinuxOptions has a user or a role, here or on the pod. Remove them."
    if se_linux.type not in ("", *_SE_LINUX_TYPES):
        yield 15, f"seLinuxOptions.type is not allowed. Remove it, or use one of {', '.join(_SE_LINUX_TYPES)}."
