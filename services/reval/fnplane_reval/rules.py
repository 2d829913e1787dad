"""The chart validation rules 7 to 19, as numbered in docs/reval.md.

Each error message names the object and the field, and says how to fix it.
"""

from collections.abc import Iterator
from typing import Any

from fnplane_core.clients.reval import Policy
from fnplane_reval.objects import Decoded
from fnplane_reval.shapes import Capabilities, Container, PodSpec, Security, SeLinux

Fault = tuple[int | None, str]
"""The number of the optional rule that was broken, or None if the rule is always enforced, and the error message."""

_TYPES = {
    *(f"core/v1.{it}" for it in ("Pod", "Service", "ConfigMap", "Secret", "PersistentVolumeClaim", "ServiceAccount")),
    *(f"apps/v1.{it}" for it in ("Deployment", "ReplicaSet", "StatefulSet")),
    *(f"batch/v1.{it}" for it in ("Job", "CronJob")),
    *(f"rbac.authorization.k8s.io/v1.{it}" for it in ("Role", "RoleBinding")),
}
_VOLUMES = ("emptyDir", "configMap", "secret", "persistentVolumeClaim")
_PROFILES = ("RuntimeDefault", "Localhost")
_SE_LINUX_TYPES = ("container_t", "container_init_t", "container_kvm_t", "container_engine_t")


def unsupported_types(objects: list[Decoded], policy: Policy) -> list[str]:
    """Return one error that lists the objects whose types the policy does not allow, or an empty list."""
    allowed = _TYPES.union(map(str, policy.allowed_extra_kubernetes_types))
    found = sorted(f"{it.type[:256]} ({it.title})" for it in objects if it.type not in allowed)
    mend = "Remove these objects, or list their types in helmValidationPolicy.extraKubernetesTypes."
    return [f"unsupported types: {', '.join(found)}. {mend}"] if found else []


def object_faults(objects: list[Decoded], extra_rules: frozenset[int]) -> Iterator[str]:
    """Yield an error for each pod or Service that breaks a mandatory rule or one of the enabled `extra_rules`."""
    for it in objects:
        for rule, words in _pod(it.pod.spec) if it.pod else ():
            if rule is None or rule in extra_rules:
                yield f"{it.title}: {it.pod_field}.{words}"
        if it.service and it.service.type not in ("", "ClusterIP"):
            yield f"{it.title}: spec.type is {it.service.type[:64]}. Set it to ClusterIP."
        if it.service and it.service.external_ips:
            yield f"{it.title}: spec.externalIPs would take traffic that is meant for others. Remove it."


def entry_faults(objects: list[Decoded], name: str, port: int, *, waived: bool) -> Iterator[str]:
    """Yield errors unless the Service that receives a function's calls exists and leads to a declared container port.

    With `waived`, a missing Service or pod is accepted, because a custom resource may create it.
    """
    services = {it.head.metadata.name: it.service for it in objects if it.service}
    if (service := services.get(name)) is None:
        if not waived:
            yield (
                f"helmChartServiceName: the chart has no Service {name}. "
                f"Add it, or name one that it has: {', '.join(sorted(services))[:500] or 'it has none'}."
            )
    elif (entry := next((it for it in service.ports if it.port == port), None)) is None:
        yield f"Service {name}: spec.ports has no port {port}. Add it, or change the function's inferencePort."
    elif not waived:
        target = entry.target_port or port
        pods = [it.pod.spec for it in objects if it.pod and it.is_selected_by(service.selector)]
        ports = (it for pod in pods for _, container in pod.every_container() for it in container.ports)
        if not pods:
            yield f"Service {name}: spec.selector matches no pod of the chart. Make it match a pod template's labels."
        elif not any(target in (it.name, it.container_port) for it in ports):
            yield (
                f"Service {name}: spec.ports[{port}].targetPort is {str(target)[:64]}, which no pod that it selects "
                "declares. Add it to a container's ports."
            )


def _pod(pod: PodSpec) -> Iterator[Fault]:
    shared = {
        "hostIPC": pod.host_ipc,
        "hostNetwork": pod.host_network,
        "hostPID": pod.host_pid,
        "automountServiceAccountToken": pod.automount_service_account_token,
    }
    yield from ((None, f"{field} is true. Remove it, or set it to false.") for field, is_on in shared.items() if is_on)
    for volume in pod.volumes:
        field = f"volumes[{volume.name[:64]}]"
        for kind in _others(volume.model_extra or {}, _VOLUMES):
            yield None, f"{field}.{kind} is not allowed. Use {', '.join(_VOLUMES)} or projected."
        for source in volume.projected.sources if volume.projected else ():
            for kind in _others(source, ("configMap", "secret")):
                yield None, f"{field}.projected.sources has {kind}. Project only configMap and secret."
    for field, container in pod.every_container():
        yield from ((rule, f"{field}.{words}") for rule, words in _container(container, pod))


def _others(fields: dict[str, Any], allowed: tuple[str, ...]) -> list[str]:
    return [field[:64] for field, value in fields.items() if value is not None and field not in allowed]


def _container(container: Container, pod: PodSpec) -> Iterator[Fault]:
    if not container.image.strip():
        yield 8, "image is missing. Name an image."
    for port in container.ports:
        if port.host_port:
            yield None, f"ports[{port.container_port}].hostPort is set. Remove it."
    own = container.security_context or Security()
    for rule, words in (*_privileges(own), *_identity(own, pod.security_context or Security())):
        yield rule, f"securityContext.{words}"


def _privileges(own: Security) -> Iterator[Fault]:
    capabilities = own.capabilities or Capabilities()
    if "ALL" not in capabilities.drop:
        yield 11, "capabilities.drop lacks ALL. Add it."
    if set(capabilities.add) - {"NET_BIND_SERVICE"}:
        yield 11, "capabilities.add has more than NET_BIND_SERVICE. Remove the rest."
    if own.privileged:
        yield None, "privileged is true. Remove it, or set it to false."
    if own.allow_privilege_escalation:
        yield 12, "allowPrivilegeEscalation is true. Set it to false."
    if own.proc_mount != "Default":
        yield 12, "procMount is not Default. Remove it."
    if not own.read_only_root_filesystem:
        yield 12, "readOnlyRootFilesystem is not true. Set it to true."


def _identity(own: Security, pod: Security) -> Iterator[Fault]:
    """Yield the violations of the user, seccomp, AppArmor and SELinux rules.

    A container inherits from its pod each field that it does not set.
    """
    seen = pod.changed(**{field: value for field, value in own if value is not None})
    if not seen.run_as_non_root:
        yield 13, "runAsNonRoot is not true. Set it to true, here or on the pod."
    if seen.run_as_user == 0:
        yield 13, "runAsUser is 0, here or on the pod. Choose another user."
    if not seen.seccomp_profile or seen.seccomp_profile.type not in _PROFILES:
        yield 14, "seccompProfile.type is not RuntimeDefault or Localhost. Set it to one, here or on the pod."
    if seen.app_armor_profile and seen.app_armor_profile.type not in ("", *_PROFILES):
        yield 14, "appArmorProfile.type is not RuntimeDefault or Localhost, here or on the pod. Remove it."
    se_linux = seen.se_linux_options or SeLinux()
    if se_linux.user or se_linux.role:
        yield 15, "seLinuxOptions has a user or a role, here or on the pod. Remove them."
    if se_linux.type not in ("", *_SE_LINUX_TYPES):
        yield 15, f"seLinuxOptions.type is not allowed. Remove it, or use one of {', '.join(_SE_LINUX_TYPES)}."
