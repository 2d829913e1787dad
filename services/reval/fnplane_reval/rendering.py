"""Renders a chart's archive into Kubernetes objects.

YAML parsers disagree about values such as `1e5`, `y` and `1:30`. So `helm`, which uses the same parser as Kubernetes,
is run a second time to convert its own output to JSON. Those JSON objects are both validated and deployed.
"""

import asyncio
import json
import re
from base64 import b64decode
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from fnplane_core.charts import RELEASE
from fnplane_core.clients.reval import Object, Question
from fnplane_reval.archive import repack
from fnplane_reval.faults import BadChart
from fnplane_reval.helm import Helm
from fnplane_reval.settings import ChartSettings

_KUBERNETES = "v1.34.0"
_VERSION = re.compile(r"v?[0-9]+(\.[0-9]+){0,2}([-+][0-9A-Za-z.+-]+)?")
_SEPARATOR = re.compile(r"^---(?=\s|$)", re.MULTILINE)
_CONTENT = re.compile(r"^[^\S\n]*[^#\s]", re.MULTILINE)
_SOURCE = re.compile(r"^# Source: (.{1,200})", re.MULTILINE)
_OBJECT_BYTES = 1_049_600
_DEEPEST = 100
_PARSER = {
    "Chart.yaml": "{apiVersion: v2, name: parser, version: 1.0.0}",
    "templates/parsed.yaml": "{{ range .Values.documents }}\n# parsed {{ fromYaml . | toJson | b64enc }}\n{{ end }}",
}


def kubernetes_version(given: str) -> str:
    """Return the Kubernetes version to render for, or the default if none is given. Raise InvalidChart if malformed."""
    if given and not _VERSION.fullmatch(given):
        raise BadChart("k8sVersion is not a version. Write it as in v1.34.0.")
    return given or _KUBERNETES


async def render(program: str, archive: bytes, question: Question, settings: ChartSettings) -> list[Object]:
    """Render a chart with the `helm` at `program`. Raise InvalidChart if that fails or exceeds a limit."""
    seconds, limit = settings.max_chart_render_seconds, settings.max_chart_rendered_bytes
    options = [
        *("--include-crds", "--no-hooks", f"--namespace={question.namespace or question.release_name or RELEASE}"),
        f"--kube-version={kubernetes_version(question.k8s_version)}",
        *(f"--api-versions={it}" for it in question.api_versions),
    ]
    with TemporaryDirectory(prefix="fnplane-chart-") as directory:
        helm = Helm(program, Path(directory), settings)
        await asyncio.to_thread(repack, archive, helm.scratch / "chart.tgz", settings.max_chart_unpacked_bytes)
        try:
            async with asyncio.timeout(seconds):
                text = await helm.template("chart.tgz", question.configuration, *options, limit=limit)
                documents = [it for it in _SEPARATOR.split(re.sub(r"\r\n?", "\n", text)) if _CONTENT.search(it)]
                _require_few(len(documents), settings)
                parsed = await _parse(helm, documents, limit)
        except TimeoutError:
            raise BadChart(
                f"helmChart: rendering takes over {seconds} s (FNPLANE_MAX_CHART_RENDER_SECONDS). "
                "Look for a loop that does not end."
            ) from None
    objects = await asyncio.to_thread(_objects, documents, parsed)
    _require_few(len(objects), settings)
    return objects


async def _parse(helm: Helm, documents: list[str], limit: int) -> list[str]:
    """Convert each YAML document to base64-encoded JSON, by rendering a small chart that calls Helm's `fromYaml`."""
    (helm.scratch / "parser/templates").mkdir(parents=True)
    for name, content in _PARSER.items():
        (helm.scratch / "parser" / name).write_text(content)
    text = await helm.template("parser", {"documents": documents}, limit=2 * limit)
    return re.findall(r"^# parsed (\S*)", text, re.MULTILINE) if documents else []


def _objects(documents: list[str], parsed: list[str]) -> list[Object]:
    objects: list[Object] = []
    for document, encoded in zip(documents, parsed, strict=True):
        source = match[1] if (match := _SOURCE.search(document)) else "a template"
        content = b64decode(encoded)
        if len(document.encode()) > _OBJECT_BYTES or len(content) > 2 * _OBJECT_BYTES:
            raise BadChart(f"{source}: an object is over {_OBJECT_BYTES} bytes. Split it, or make it smaller.")
        try:
            found = json.loads(content)
            _require_shallow(found, _DEEPEST)
        except (ValueError, RecursionError):
            raise BadChart(f"{source}: an object is nested over {_DEEPEST} deep, or is not data. Correct it.") from None
        if isinstance(found, dict) and "Error" in found and "kind" not in found:
            raise BadChart(f"{source} is not valid YAML: {str(found['Error'])[:500]}. Correct it.")
        objects += _flattened(found, source)
    return objects


def _flattened(found: Any, source: str) -> Iterator[Object]:
    """Yield a document's object, or each item if it is a List.

    A document without a kind or apiVersion yields nothing.
    """
    if not (isinstance(found, dict) and found.get("apiVersion") and found.get("kind")):
        return
    if str(found["kind"]).endswith("List") and ("items" in found or found["kind"] == "List"):
        if not isinstance(items := found.get("items") or [], list):
            raise BadChart(f"{source}: the items of a {found['kind']} must be a list. Correct it.")
        implied = {} if found["kind"] == "List" else {"apiVersion": found["apiVersion"], "kind": found["kind"][:-4]}
        for item in items:
            yield from _flattened(implied | item if isinstance(item, dict) else None, source)
    elif not (isinstance(metadata := found.get("metadata"), dict) and metadata.get("name")):
        raise BadChart(f"{source}: a {str(found['kind'])[:64]} has no metadata.name. Give it one.")
    else:
        yield found


def _require_shallow(value: Any, levels: int) -> None:
    if levels < 0:
        raise RecursionError
    for child in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        _require_shallow(child, levels - 1)


def _require_few(count: int, settings: ChartSettings) -> None:
    if count > settings.max_chart_objects:
        raise BadChart(
            f"helmChart: it renders {count} objects, and the limit is {settings.max_chart_objects} "
            "(FNPLANE_MAX_CHART_OBJECTS). Make fewer."
        )
