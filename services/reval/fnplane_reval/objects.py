"""Parses a Kubernetes object from a rendered Helm chart. Only the fields that validation reads are parsed."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from pydantic import ValidationError

from fnplane_contracts.chart_validation import RenderedObject
from fnplane_reval.errors import InvalidChart
from fnplane_reval.kube_models import AliasOnlyModel, Labels, ObjectHeader, PodTemplate, ServiceSpec

S = TypeVar("S", bound=AliasOnlyModel)

_TEMPLATE = ("spec", "template")
_POD_TEMPLATE_PATHS = {
    "core/v1.Pod": (),
    "apps/v1.Deployment": _TEMPLATE,
    "apps/v1.ReplicaSet": _TEMPLATE,
    "apps/v1.StatefulSet": _TEMPLATE,
    "apps/v1.DaemonSet": _TEMPLATE,  # Allowed only if a policy lists it as an extra type.
    "batch/v1.Job": _TEMPLATE,
    "batch/v1.CronJob": ("spec", "jobTemplate", *_TEMPLATE),
}
_STATEFUL_SET_LABELS = {"apps.kubernetes.io/pod-index", "statefulset.kubernetes.io/pod-name"}
"""The labels that Kubernetes adds to the pods of a StatefulSet."""
_FIXES = {
    "missing": "is missing. Add it",
    "too_short": "is empty. Add to it",
    "string": "is not a string. Put it in quotes",
    "int": "is not a whole number. Write one, without quotes",
    "bool": "is not true or false. Write one of them, without quotes",
    "tuple": "is not a list. Make it one",
    "dict": "is not a map. Make it one",
    "model": "is not a map. Make it one",
}
"""Maps each type of pydantic validation error to the text that follows the field's name in the error message."""


@dataclass(frozen=True)
class DecodedObject:
    """A Kubernetes object that a Helm chart rendered, held in two forms.

    `raw` is the object's JSON. The other fields are typed models of the parts that the validation rules read. fnplane
    may rewrite an object before deploying it, for example to remove a pod's node selector. Such changes apply only to
    `raw`, and the typed models keep what the chart rendered.
    """

    raw: RenderedObject
    header: ObjectHeader
    type: str
    pod: PodTemplate | None
    service: ServiceSpec | None

    @classmethod
    def of(cls, raw: RenderedObject) -> Self:
        """Decode a Kubernetes object that was rendered from a Helm chart.

        Raise InvalidChart if a field that chart validation needs is missing or malformed.
        """
        header = _decode(ObjectHeader, raw, ())
        type = f"{'' if '/' in header.api_version else 'core/'}{header.api_version}.{header.kind}"
        if header.api_version.startswith("core/"):
            raise InvalidChart(f"{_title(raw)}: apiVersion has the group core, which has no name. Write v1.")
        pod = _decode(PodTemplate, raw, _POD_TEMPLATE_PATHS[type]) if type in _POD_TEMPLATE_PATHS else None
        return cls(raw, header, type, pod, _decode(ServiceSpec, raw, ("spec",)) if type == "core/v1.Service" else None)

    @property
    def title(self) -> str:
        """The object's kind and name, for error messages."""
        return _title(self.raw)

    @property
    def pod_field(self) -> str:
        """The dotted path of the object's pod spec, for error messages."""
        return ".".join((*_POD_TEMPLATE_PATHS[self.type], "spec"))

    @property
    def raw_pod(self) -> RenderedObject:
        """The pod template within the object's raw JSON. It is not a copy, so changing it changes the object."""
        pod: RenderedObject = _value_at(self.raw, _POD_TEMPLATE_PATHS[self.type])
        return pod

    def is_selected_by(self, selector: Labels) -> bool:
        """Return whether a Service's selector matches this object's pods."""
        if not (self.pod and selector):
            return False
        labels = self.pod.metadata.labels if self.pod.metadata else {}
        added = _STATEFUL_SET_LABELS if self.header.kind == "StatefulSet" else set()
        return all(key in added or (key in labels and labels[key] == value) for key, value in selector.items())


def stateful_set_labels(selector: Labels) -> Labels:
    """Return only those entries of a label selector that select one specific pod of a StatefulSet.

    These are the labels for the pod's name and index, which Kubernetes sets by itself.
    """
    return {key: value for key, value in selector.items() if key in _STATEFUL_SET_LABELS}


def images_in(value: Any) -> Iterator[str]:
    """Yield the image of every regular and init container in a Kubernetes object.

    The object is searched at any depth, so that pods in custom resources are included.
    """
    if isinstance(value, dict):
        for field in ("containers", "initContainers"):
            containers = value[field] if isinstance(value.get(field), list) else []
            yield from (
                container["image"]
                for container in containers
                if isinstance(container, dict) and isinstance(container.get("image"), str)
            )
    for child in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from images_in(child)


def _title(raw: RenderedObject) -> str:
    return f"{str(raw['kind'])[:64]} {str(raw['metadata']['name'])[:253]}"


def _value_at(value: Any, path: tuple[str, ...]) -> Any:
    for field in path:
        value = value.get(field) if isinstance(value, dict) else None
    return {} if value is None else value


def _decode(model: type[S], raw: RenderedObject, path: tuple[str, ...]) -> S:
    """Parse one nested field of a Kubernetes object as `model`. `path` is the list of keys that leads to it.

    If parsing fails, raise `InvalidChart`, with a message that names the first bad field and says how to fix it.
    """
    try:
        return model.model_validate(_value_at(raw, path))
    except ValidationError as error:
        first_error = error.errors(include_input=False)[0]
        field = "".join(
            f"[{part}]" if isinstance(part, int) else f".{part[:64]}" for part in (*path, *first_error["loc"])
        )
        kind = first_error["type"].removesuffix("_type")
        fix = _FIXES.get(kind, "is not valid. Correct it")
        raise InvalidChart(f"{_title(raw)}: {field.lstrip('.')} {fix}.") from None
