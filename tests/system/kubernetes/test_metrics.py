"""Runs the observability chart's scrape jobs, dashboards and rules in a real Prometheus, against real metrics."""

import json
import re

import pytest
import yaml

from tests.support.commands import Up
from tests.support.helm.cli import CHARTS, of_kind, rendered_objects
from tests.support.helm.profiles import render_observability
from tests.support.kubernetes import scraping
from tests.support.kubernetes.rig import H100, until
from tests.support.llms import chat, llm
from tests.support.plane import ok

pytestmark = [pytest.mark.real, pytest.mark.timeout(900)]

SERVICES = ("api", "autoscaler", "invocation", "reval")
_SELECTOR = re.compile(r"\b([A-Za-z_]\w*)\b(?!\s*\(| by)(\{[^}]*\})?")
_GROUPING = re.compile(r"\bby \(([^)]*)\)")


@pytest.fixture
def up(rig, tmp_path):
    """A second control plane, an `fnplane up`, that provides the services' metrics for Prometheus to scrape.

    It runs functions as local processes. The control plane that manages the test's Kubernetes cluster cannot be
    scraped, because it is on another simulated host.
    """
    with rig.host.entered(), Up(tmp_path) as up:
        yield up


def test_every_metric_and_label_that_dashboards_and_rules_use_is_exported(rig, up):
    manifests = rendered_objects(render_observability({"monitors": {"interval": "1s"}}))
    files = {name: text for each in of_kind(manifests, "ConfigMap").values() for name, text in each["data"].items()}
    dashboards = [json.loads(text) for name, text in files.items() if name.endswith(".json")]
    dashboard_queries = [
        target["expr"] for each in dashboards for panel in each["panels"] for target in panel["targets"]
    ]
    for variable in (it for each in dashboards for it in each["templating"]["list"][1:]):
        dashboard_queries.append(re.sub(r"label_values\((.*), (\w+)\)", r"count by (\2) (\1)", variable["query"]))
    dashboard_queries = [re.sub(r"\$\w+", ".*", query.replace("$__rate_interval", "1m")) for query in dashboard_queries]
    rules = yaml.safe_load(files["rules.yaml"])
    alert_queries = [rule["expr"] for group in rules["groups"] for rule in group["rules"]]
    rules["groups"].append({"name": "always", "interval": "1s", "rules": [{"alert": "Always", "expr": "up"}]})

    with rig.home.entered():
        function = rig.function().deploy(**H100)
    model, failing = llm(up.plane).deploy(minInstances=0), up.plane.probe().deploy()
    collector = _with_targets_of(up, yaml.safe_load(files["collector.yaml"]))
    with scraping.prometheus(rig.cluster, manifests, collector, rules) as run_query:
        # On a busy machine any one scrape may time out, so each query only has to match once.
        jobs = [f'up{{job="fnplane-{job}"}} == 1' for job in ("control", "operator", "agent", "workers")]
        empty_queries = [*dashboard_queries, *jobs, 'fnplane_http_request_seconds_count{operation="ready"}']

        def all_have_series():
            with rig.home.entered():
                ok(function.call())
            assert failing.call("/raw", content=b"HTTP/1.1 500 No\r\ncontent-length: 0\r\n\r\n").status_code == 500
            ok(chat(model, stream=True))
            ok(up.plane.http.get(model.path))
            empty_queries[:] = [query for query in empty_queries if not run_query(query)]
            return not empty_queries

        try:
            until(all_have_series)
        except AssertionError as error:
            error.add_note(f"These have no series: {empty_queries}")
            raise
        for query in dashboard_queries + alert_queries:
            _check_labels(query, run_query)

        own_series = run_query('{job=~".+", __name__!~"(process|scrape)_.*|.*_created|up|ALERTS.*"}')
        exported = {series["__name__"] for series in own_series}
        page = (CHARTS.parent / "docs/reference/metrics.md").read_text()
        documented = set(re.findall(r"^\| `(\w+)`", page, re.MULTILINE))
        assert not {re.sub("_(bucket|sum|count)$", "", name) for name in exported - documented} - documented


def _check_labels(query, run_query):
    """Assert that each metric in the query has a series with every label that the query filters or groups by."""
    bare = re.sub(r"\[\w+\]|\b(and|unless)\b", "", _GROUPING.sub("by ()", query))
    selectors = _SELECTOR.findall(bare)
    assert selectors, query
    for metric, matchers in selectors:
        wanted = {*re.findall(r"(\w+)[=!]", matchers), *re.findall(r"\w+", " ".join(_GROUPING.findall(query)))}
        matched = run_query(f"{metric}[1h]")
        assert any(wanted <= series.keys() for series in matched), f"No {metric} has {wanted}, for {query}"


def _with_targets_of(up, collector):
    """Return the metrics collector's settings with the services of the `fnplane up` process added as static targets.

    The collector cannot discover that process, because it runs outside the cluster. The metrics are scraped from its
    API port, which requires a token.
    """
    pod = {"__meta_kubernetes_pod_container_port_name": "metrics"}
    name = "__meta_kubernetes_pod_label_app_kubernetes_io_name"
    targets = [{"targets": [f"{each}.localhost"], "labels": pod | {name: each}} for each in SERVICES]
    static_target = {"static_configs": targets, "proxy_url": up.plane.url, "bearer_token": up.plane.token}
    scraping.jobs_of(collector)["fnplane-control"].update(static_target)
    return collector
