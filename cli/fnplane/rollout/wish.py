"""Reads a function's desired state from a user's files: a YAML description, or NVCF's JSON."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fnplane.client import Invalid
from fnplane.rollout.code import Code
from fnplane.rollout.description import Description
from fnplane.rollout.source import Mistake, Place, Source, validated
from fnplane.rollout.state import Specs, canonical
from fnplane_api.deployments.schemas import NewDeployment, NewSpec
from fnplane_api.functions.model import Definition
from fnplane_api.functions.schemas import NewFunction
from fnplane_core import errors
from fnplane_core.clients.ess import SecretData
from fnplane_core.definitions import as_data
from fnplane_core.workloads import PROCESS_SCHEME

Offers = Callable[[], Mapping[str, list[str]] | None]
"""A function that returns the instance types of each GPU, or None if the credential may not list them.

It is a function so that the control plane is asked only after the file has been validated.
"""

_SPECIFICATIONS = "deploymentSpecifications"
_OUR_NAMES = {"containerEnvironment": "env", "containerArgs": "command", "containerImage": "image", "models": "models"}


@dataclass(frozen=True)
class Wish:
    """The definition, deployment specifications, secrets and code that a user's files ask for."""

    definition: Definition
    specs: Specs
    """The deployment specifications. If the files give none, this is empty and the current ones are kept."""
    secrets: SecretData = field(default_factory=dict, repr=False)
    code: Code | None = None


def read(file: Path, deployment: Path | None, environment: Mapping[str, str], offers: Offers, copies: Path) -> Wish:
    """Read the desired state from `file`, which is treated as NVCF's JSON if it has an `inferenceUrl`."""
    source = Source(file)
    if "inferenceUrl" in source.fields:
        return _of_nvcf(source, Source(deployment) if deployment else None, offers)
    if deployment:
        raise Invalid(f"{deployment} goes with a definition in NVCF's JSON, and {file} has no inferenceUrl.")
    with source.blamed():
        return _of_description(validated(Description, source.fields), file, environment, offers, copies)


def _of_description(
    given: Description, file: Path, environment: Mapping[str, str], offers: Offers, copies: Path
) -> Wish:
    code, image = None, given.image
    if given.is_local:
        directory = (file.parent / (given.directory or ".")).resolve()
        code = Code.of(directory, copies, ignore=given.ignore or (), besides=file.parent.resolve() / file.name)
        image = f"{PROCESS_SCHEME}{code.copy}"
    for index, name in enumerate(given.secrets or ()):
        if not environment.get(name, "").strip():
            raise Mistake(("secrets", index), f"the environment variable {name} is not set, or is empty")
    secrets = [{"name": name, "value": environment[name]} for name in given.secrets or ()]
    try:
        function = validated(NewFunction, given.definition(image) | {"secrets": secrets})
    except Mistake as mistake:
        raise _in_our_words(mistake) from None
    gpu, instance_type = _offered((), given.gpu, given.instance_type, given.gpu_count or 1, offers())
    spec = validated(NewSpec, given.specification(gpu, instance_type))
    return Wish(function.to_definition(), canonical([spec]), as_data(function.secrets or []), code)


def _in_our_words(mistake: Mistake) -> Mistake:
    """Replace the API's field name at the start of an error with the description's name for that field.

    Rules that span several fields are checked by the API's models, so their messages use the API's names.
    """
    first, _, rest = str(mistake).partition(" ")
    return Mistake((_OUR_NAMES[first],), rest) if first in _OUR_NAMES else mistake


def _of_nvcf(source: Source, deployment: Source | None, offers: Offers) -> Wish:
    fields = dict(source.fields)
    inline = fields.pop(_SPECIFICATIONS, None)
    with source.blamed():
        function = validated(NewFunction, fields)
        if deployment and inline is not None:
            raise Mistake((_SPECIFICATIONS,), f"is also given by {deployment.path}")
    specs: Specs = []
    if deployment or inline is not None:
        with (deployment or source).blamed():
            specs = _specs(deployment.fields if deployment else {_SPECIFICATIONS: inline}, offers)
    if function.llm_invocation_config and not function.llm_invocation_config.priority:
        function = function.changed(llm_invocation_config=None)  # The control plane stores an empty one as None.
    return Wish(function.to_definition(), specs, as_data(function.secrets or []))


def _specs(fields: dict[str, Any], offers: Offers) -> Specs:
    given, offered = validated(NewDeployment, fields).deployment_specifications, offers()
    names = [_offered((_SPECIFICATIONS, n), it.gpu, it.instance_type, 1, offered) for n, it in enumerate(given)]
    try:
        return canonical(
            [it.changed(gpu=gpu, instance_type=kind) for it, (gpu, kind) in zip(given, names, strict=True)]
        )
    except errors.Invalid as error:
        raise Mistake((_SPECIFICATIONS,), str(error)) from None


def _offered(
    place: Place, gpu: str, instance_type: str | None, count: int, offers: Mapping[str, list[str]] | None
) -> tuple[str, str]:
    """Return the GPU name and the instance type as the clusters spell them. Raise `ConfigError` unless one fits."""
    if offers is None:  # Use the agents' naming scheme. The control plane rejects a type that no cluster offers.
        return gpu, instance_type or (f"NCP.CPU_{count}x" if gpu.upper() == "CPU" else f"NCP.GPU.{gpu}_{count}x")
    name = next((it for it in offers if it.lower() == gpu.lower()), None)
    if name is None:
        raise Mistake((*place, "gpu"), f"no cluster offers {gpu}; on offer: {', '.join(sorted(offers)) or 'nothing'}")
    pattern = re.escape(instance_type) if instance_type else f".*_{count}x"
    fitting = sorted({it for it in offers[name] if re.fullmatch(pattern, it, re.IGNORECASE)})
    if len(fitting) > 1:
        raise Mistake((*place, "gpu"), f"could be {' or '.join(fitting)}, so give instanceType too")
    if not fitting:
        field = "instanceType" if instance_type else "gpuCount"
        raise Mistake((*place, field), f"no cluster offers that; {name} comes as {', '.join(offers[name])}")
    return name, fitting[0]
