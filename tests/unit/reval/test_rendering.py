"""Tests of rendering untidy but valid charts, and of refusing malformed or oversized ones."""

import gzip
import io
import json
import os
import tarfile
from base64 import b64encode

import psutil
import pytest

from tests.support.reval.charts import CHART_YAML, chart_of, package_chart
from tests.support.reval.objects import config_map

pytestmark = pytest.mark.real

CONFIG_MAP = "apiVersion: v1\nkind: ConfigMap\nmetadata:\n  name: a\n"
MIB = 2**20


def chart_with_template(text, **files):
    return package_chart({"templates/a.yaml": text} | files)


def subchart(files):
    return package_chart(files | {"Chart.yaml": CHART_YAML.replace("chart", "sub")}, root="sub/")


def test_untidy_chart_is_rendered(reval):
    untidy = f"\ufeff---\n\n--- # none\n# nothing\n---\n{CONFIG_MAP}data:\n  text: |\n    a\n    ---\n...\n---\n"
    listed = {"apiVersion": "v1", "kind": "List", "items": [config_map("b"), None, config_map("c")]}
    files = {
        "Chart.yaml": f"{CHART_YAML}dependencies: [{{name: sub, version: 1.0.0}}]".replace("\n", "\r\n"),
        "templates/a.yaml": untidy.replace("\n", "\r\n"),
        "templates/list.yaml": json.dumps(listed),
        "templates/anchors.yml": "{apiVersion: v1, kind: ConfigMap, metadata: &it {name: d}, data: {<<: *it, b: c}}",
        "templates/cr.yaml": "\r---\r".join(json.dumps(config_map(name)) for name in "hi"),
        "templates/kindless.yaml": "note: not an object",
        "templates/hook.yaml": f"{CONFIG_MAP}  annotations: {{helm.sh/hook: test}}",
        "templates/NOTES.txt": "Thanks: {{ .Release.Name }}: :",
        "templates/._a.yaml": b"\0\5\26\7{{",
        "charts/sub-1.0.0.tgz": subchart({"templates/a.yaml": json.dumps(config_map("e"))}),
        "charts/open/Chart.yaml": CHART_YAML.replace("chart", "open"),
        "charts/open/templates/a.yaml": json.dumps(config_map("f")),
        "crds/a.yaml": json.dumps(config_map("g")),
    }
    rendered = {it["metadata"]["name"]: it["data"] for it in reval.objects(package_chart(files, root="./chart/"))}
    assert rendered == {name: {} for name in "bcefghi"} | {"a": {"text": "a\n---\n"}, "d": {"name": "d", "b": "c"}}


def test_values_and_objects_are_typed_as_helm_and_kubernetes_type_them(reval):
    values = {"big": 1000000, "float": "1e5", "octal": "012", "word": "on", "gone": None, "odd": "é😀\x85\u2028\x7f\t"}
    text = CONFIG_MAP + "data: {{ toJson .Values }}\nbare: [{{ .Values.big }}, 1e5, 012, on, y, 1:30, 2026-01-01, 0o12]"
    text = text.replace("toJson .Values", 'set .Values "odd" (b64enc .Values.odd) | toJson')
    (rendered,) = reval.objects(chart_with_template(text, **{"values.yaml": "gone: here"}), configuration=values)
    odd = b64encode(values["odd"].encode()).decode()
    assert rendered["data"] == {"big": 1000000, "float": "1e5", "octal": "012", "word": "on", "odd": odd}
    assert json.dumps(rendered["bare"]) == '[1000000, 100000, 10, true, true, "1:30", "2026-01-01", 10]'


def test_chart_sees_the_requested_namespace_and_capabilities(reval):
    expression = "{{ .Release.Name }} {{ .Release.Namespace }} {{ .Capabilities.KubeVersion }}"
    chart = chart_with_template(CONFIG_MAP + f'seen: {expression} {{{{ .Capabilities.APIVersions.Has "a.io/v1" }}}}')
    assert reval.objects(chart, releaseName="r")[0]["seen"] == "mini-service r v1.34.0 false"
    (rendered,) = reval.objects(chart, namespace="n", k8sVersion="v1.31.2", apiVersions=["a.io/v1"])
    assert rendered["seen"] == "mini-service n v1.31.2 true"
    assert reval.only_error(chart, k8sVersion="latest").startswith("k8sVersion")


def chart_with_symlink():
    archive, entry = io.BytesIO(), tarfile.TarInfo("chart/values.yaml")
    entry.type, entry.linkname = tarfile.SYMTYPE, "../elsewhere"
    with tarfile.open(fileobj=archive, mode="w:gz") as packed:
        packed.addfile(entry)
    return archive.getvalue()


def chart_with_long_header():
    archive, entry = io.BytesIO(), tarfile.TarInfo("chart/Chart.yaml")
    entry.pax_headers = {f"a{n}": "" for n in range(10_000)}
    with tarfile.open(fileobj=archive, mode="w:gz") as packed:
        packed.addfile(entry)
    return archive.getvalue()


def billion_laughs_chart():
    levels = (f"l{n + 1}: &l{n + 1} [{', '.join([f'*l{n}'] * 9)}]" for n in range(12))
    return chart_with_template(CONFIG_MAP + "\n".join(["l0: &l0 ha", *levels]))


BAD_CHARTS = {
    "not an archive": (lambda: b"<html>", "not a whole .tgz file"),
    "cut short": (lambda: chart_with_template(CONFIG_MAP)[:-20], "not a whole .tgz file"),
    "climbing": (lambda: package_chart({"../../a": ""}), "outside the chart's directory"),
    "absolute": (lambda: package_chart({}, root="/chart/"), "outside the chart's directory"),
    "climbing within": (
        lambda: package_chart({"charts/a.tgz": subchart({"../../a": ""})}),
        "outside the chart's directory",
    ),
    "long header": (chart_with_long_header, "not a whole .tgz file"),
    "link": (chart_with_symlink, "is a link"),
    "large": (lambda: os.urandom(10 * MIB + 1), "FNPLANE_MAX_CHART_BYTES"),
    "bomb": (lambda: gzip.compress(bytes(MIB)) * 5000, "FNPLANE_MAX_CHART_UNPACKED_BYTES"),
    "bomb within": (lambda: package_chart({"charts/a.tgz": gzip.compress(bytes(MIB)) * 200}), "UNPACKED_BYTES"),
    "library": (
        lambda: package_chart({"Chart.yaml": f"{CHART_YAML}type: library"}),
        "library charts are not installable",
    ),
    "unbundled": (
        lambda: package_chart({"Chart.yaml": f"{CHART_YAML}dependencies: [{{name: db}}]"}),
        "missing in charts/",
    ),
    "failing": (lambda: chart_with_template("{{ .Values.a.b }}"), "chart/templates/a.yaml:1"),
    "not yaml": (lambda: package_chart({"crds/a.yaml": "a: [b"}), "crds/a.yaml is not valid YAML"),
    "nameless": (
        lambda: chart_with_template("{apiVersion: v1, kind: Secret}"),
        "a.yaml: a Secret has no metadata.name",
    ),
    "many": (lambda: chart_of(*(config_map(f"a{n}") for n in range(301))), "301 objects, and the limit is 300"),
    "many listed": (lambda: chart_of({"apiVersion": "v1", "kind": "List", "items": [config_map("a")] * 301}), "301"),
    "one large": (
        lambda: chart_with_template(CONFIG_MAP + 'a: {{ repeat 1049600 "a" }}'),
        "an object is over 1049600 bytes",
    ),
    "all large": (
        lambda: chart_with_template(CONFIG_MAP + 'a: {{ repeat 9000000 "a" }}'),
        "FNPLANE_MAX_CHART_RENDERED_BYTES",
    ),
    "deep": (lambda: chart_with_template(f"{CONFIG_MAP}a: {'[' * 2000}{']' * 2000}"), "nested over 100 deep"),
    "laughs": (billion_laughs_chart, "excessive aliasing"),
    "greedy": (lambda: chart_with_template('{{ repeat 4000000000 "a" }}'), "FNPLANE_MAX_CHART_MEMORY_BYTES"),
}


@pytest.mark.parametrize("name", BAD_CHARTS)
def test_a_bad_chart_is_refused_with_its_cause(reval, name):
    make, message = BAD_CHARTS[name]
    assert message in reval.only_error(make())


def test_as_many_objects_as_the_limit_pass(reval):
    assert (
        len(
            reval.objects(
                chart_with_template(f"{{{{ range until 300 }}}}\n---\n{CONFIG_MAP}a: {'b' * 20_000}\n{{{{ end }}}}")
            )
        )
        == 300
    )


def test_a_chart_just_under_the_limits_on_size_passes_and_one_just_over_does_not(reval):
    files = {f"noise{n}": os.urandom(MIB) for n in range(9)} | {f"zeros{n}": bytes(MIB) for n in range(90)}
    assert 9.3 * MIB < len(archive := chart_with_template(CONFIG_MAP, **files)) < 10 * MIB
    assert len(reval.objects(archive)) == 1
    assert "FNPLANE_MAX_CHART_UNPACKED_BYTES" in reval.only_error(
        chart_with_template(CONFIG_MAP, **files, more=bytes(MIB))
    )


def test_a_chart_that_renders_for_ever_is_stopped(short_timeout_reval):
    endless = chart_with_template("{{ $all := until 100000 }}{{ range $all }}{{ range $all }}{{ end }}{{ end }}")
    assert "over 5 s (FNPLANE_MAX_CHART_RENDER_SECONDS)" in short_timeout_reval.only_error(endless)
    assert "helm" not in [
        it.name() for it in psutil.Process(short_timeout_reval.up.process.pid).children(recursive=True)
    ]
