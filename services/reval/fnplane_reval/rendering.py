"""Renders a chart's archive into Kubernetes objects.

YAML parsers disagree about values such as `1e5`, `y` and `1:30`, so the rendered YAML is not parsed in Python. Instead
`helm`, which uses the same parser as Kubernetes, is run a second time to convert the YAML to JSON. That JSON is both
validated and deployed, so Kubernetes gets exactly the values that were checked.
"""

import asyncio
import json
import re
from base64 import b64decode
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from fnplane_contracts.chart_validation import ChartValidationRequest, RenderedObject
from fnplane_contracts.charts import RELEASE_NAME
from fnplane_core import offload
from fnplane_reval.archive import repack
from fnplane_reval.errors import InvalidChart
from fnplane_reval.helm import HelmRunner
from fnplane_reval.settings import ChartSettings

_SPLIT_ON_LOOP_BYTES = 256 * 1024
_DEFAULT_KUBERNETES_VERSION = "v1.34.0"
_VERSION = re.compile(r"v?[0-9]+(\.[0-9]+){0,2}([-+][0-9A-Za-z.+-]+)?")
_SEPARATOR = re.compile(r"^---(?=\s|$)", re.MULTILINE)
_CONTENT = re.compile(r"^[^\S\n]*[^#\s]", re.MULTILINE)
_SOURCE = re.compile(r"^# Source: (.{1,200})", re.MULTILINE)
_MAX_OBJECT_BYTES = 1_049_600
_MAX_DEPTH = 100
_PARSER_CHART = {
    "Chart.yaml": "{apiVersion: v2, name: parser, version: 1.0.0}",
    "templates/parsed.yaml": "{{ range .Values.documents }}\n# parsed {{ fromYaml . | toJson | b64enc }}\n{{ end }}",
}


def kubernetes_version(version: str) -> str:
    """Return the Kubernetes version to render for, or the default if none is given. Raise InvalidChart if malformed."""
    if version and not _VERSION.fullmatch(version):
        raise InvalidChart("k8sVersion is not a version. Write it as in v1.34.0.")
    return version or _DEFAULT_KUBERNETES_VERSION


async def render(
    program: str, archive: bytes, request: ChartValidationRequest, settings: ChartSettings
) -> list[RenderedObject]:
    """Render a chart with the `helm` at `program`, and return its Kubernetes objects.

    The chart's custom resource definitions are included, and its Helm hooks are left out. Raise InvalidChart if
    rendering fails or exceeds a limit.
    """
    seconds, limit = settings.max_chart_render_seconds, settings.max_chart_rendered_bytes
    options = [
        *("--include-crds", "--no-hooks", f"--namespace={request.namespace or request.release_name or RELEASE_NAME}"),
        f"--kube-version={kubernetes_version(request.k8s_version)}",
        *(f"--api-versions={item}" for item in request.api_versions),
    ]
    with TemporaryDirectory(prefix="fnplane-chart-") as directory:
        helm = HelmRunner(program, Path(directory), settings)
        await asyncio.to_thread(repack, archive, helm.scratch / "chart.tgz", settings.max_chart_unpacked_bytes)
        try:
            async with asyncio.timeout(seconds):
                text = await helm.template("chart.tgz", request.configuration, *options, limit=limit)
                arguments = text.encode(), settings.max_chart_objects
                is_small = len(text) <= _SPLIT_ON_LOOP_BYTES
                count, documents = _split(*arguments) if is_small else await offload.run(_split, *arguments)
                _check_object_count(count, settings)
                parsed = await _yaml_to_json(helm, documents, limit)
        except TimeoutError:
            raise InvalidChart(
                f"helmChart: rendering takes over {seconds} s (FNPLANE_MAX_CHART_RENDER_SECONDS). "
                "Look for a loop that does not end."
            ) from None
    objects = await asyncio.to_thread(_load_objects, documents, parsed)
    _check_object_count(len(objects), settings)
    return objects


def _split(rendered: bytes, most: int) -> tuple[int, list[str]]:
    """Return the number of YAML documents that are not empty, and the first `most` of them."""
    text = re.sub(r"\r\n?", "\n", rendered.decode())
    documents = [item for item in _SEPARATOR.split(text) if _CONTENT.search(item)]
    return len(documents), documents[:most]


async def _yaml_to_json(helm: HelmRunner, documents: list[str], limit: int) -> list[str]:
    """Convert each YAML document to base64-encoded JSON, by rendering a small chart that calls Helm's `fromYaml`."""
    (helm.scratch / "parser/templates").mkdir(parents=True)
    for name, content in _PARSER_CHART.items():
        (helm.scratch / "parser" / name).write_text(content)
    text = await helm.template("parser", {"documents": documents}, limit=2 * limit)
    return re.findall(r"^# parsed (\S*)", text, re.MULTILINE) if documents else []


def _load_objects(documents: list[str], parsed: list[str]) -> list[RenderedObject]:
    objects: list[RenderedObject] = []
    for document, encoded in zip(documents, parsed, strict=True):
        source = match[1] if (match := _SOURCE.search(document)) else "a template"
        content = b64decode(encoded)
        if len(document.encode()) > _MAX_OBJECT_BYTES or len(content) > 2 * _MAX_OBJECT_BYTES:
            raise InvalidChart(f"{source}: an object is over {_MAX_OBJECT_BYTES} bytes. Split it, or make it smaller.")
        try:
            value = json.loads(content)
            _check_depth(value, _MAX_DEPTH)
        except (ValueError, RecursionError):
            raise InvalidChart(
                f"{source}: an object is nested over {_MAX_DEPTH} deep, or is not data. Correct it."
            ) from None
        if isinstance(value, dict) and "Error" in value and "kind" not in value:
            raise InvalidChart(f"{source} is not valid YAML: {str(value['Error'])[:500]}. Correct it.")
        objects += _flatten_lists(value, source)
    return objects


def _flatten_lists(value: Any, source: str) -> Iterator[RenderedObject]:
    """Yield a document's object, or each item if it is a List.

    A document without a kind or apiVersion yields nothing.
    """
    if not (isinstance(value, dict) and value.get("apiVersion") and value.get("kind")):
        return
    if str(value["kind"]).endswith("List") and ("items" in value or value["kind"] == "List"):
        if not isinstance(items := value.get("items") or [], list):
            raise InvalidChart(f"{source}: the items of a {value['kind']} must be a list. Correct it.")
        implied = {} if value["kind"] == "List" else {"apiVersion": value["apiVersion"], "kind": value["kind"][:-4]}
        for item in items:
            yield from _flatten_lists(implied | item if isinstance(item, dict) else None, source)
    elif not (isinstance(metadata := value.get("metadata"), dict) and metadata.get("name")):
        raise InvalidChart(f"{source}: a {str(value['kind'])[:64]} has no metadata.name. Give it one.")
    else:
        yield value


def _check_depth(value: Any, levels: int) -> None:
    if levels < 0:
        raise RecursionError
    for child in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        _check_depth(child, levels - 1)


def _check_object_count(count: int, settings: ChartSettings) -> None:
    if count > settings.max_chart_objects:
        raise InvalidChart(
            f"helmChart: it renders {count} objects, and the limit is {settings.max_chart_objects} "
            "(FNPLANE_MAX_CHART_OBJECTS). Make fewer."
        )
