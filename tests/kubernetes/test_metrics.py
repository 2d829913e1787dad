"""The observability chart's scraping, dashboards and rules, run by a real Prometheus on what is really exported."""

import json
import re
from contextlib import contextmanager

import httpx
import pytest
import yaml

from tests.e2e.commands import Up
from tests.e2e.llms import chat, llm
from tests.e2e.plane import ok
from tests.helm.profiles import observability
from tests.helm.stacks import CHARTS, objects, of_kind
from tests.kubernetes.rig import H100, until
from tests.servers.prometheus import PrometheusServer
from tests.waiting import DEADLINE

pytestmark = [pytest.mark.real, pytest.mark.timeout(900)]

SERVICES = ("api", "autoscaler", "invocation", "reval")
_SELECTOR = re.compile(r"\b([A-Za-z_]\w*)\b(?!\s*\(| by)(\{[^}]*\})?")
_GROUPING = re.compile(r"\bby \(([^)]*)\)")


class Scraper(PrometheusServer):
    def __init__(self, config, rules):
        super().__init__()
        (self.directory / "rules.yml").write_text(json.dumps(rules))
        self._config = config | {"rule_files": ["rules.yml"]}

    def _command(self):
        command = super()._command()
        (self.directory / "prometheus.yml").write_text(json.dumps(self._config))
        return command


@pytest.fixture
def up(rig, tmp_path):
    """A plane that Prometheus can reach, and that runs processes. The cluster's own is on another host."""
    with rig.host.entered(), Up(tmp_path) as up:
        yield up


def test_every_metric_and_label_that_dashboards_and_rules_use_is_exported(rig, up):
    found = objects(observability({"monitors": {"interval": "1s"}}))
    files = {name: text for each in of_kind(found, "ConfigMap").values() for name, text in each["data"].items()}
    dashboards = [json.loads(text) for name, text in files.items() if name.endswith(".json")]
    shown = [target["expr"] for each in dashboards for panel in each["panels"] for target in panel["targets"]]
    for variable in (it for each in dashboards for it in each["templating"]["list"][1:]):
        shown.append(re.sub(r"label_values\((.*), (\w+)\)", r"count by (\2) (\1)", variable["query"]))
    shown = [re.sub(r"\$\w+", ".*", query.replace("$__rate_interval", "1m")) for query in shown]
    rules = yaml.safe_load(files["rules.yaml"])
    alerting = [rule["expr"] for group in rules["groups"] for rule in group["rules"]]
    rules["groups"].append({"name": "always", "interval": "1s", "rules": [{"alert": "Always", "expr": "up"}]})

    with rig.home.entered():
        function = rig.function().deploy(**H100)
    model, failing = llm(up.plane).deploy(minInstances=0), up.plane.probe().deploy()
    with _scraping(rig, up, found, yaml.safe_load(files["collector.yaml"]), rules) as ask:
        # On a busy machine any one scrape may time out, so what counts is that each has been seen.
        jobs = [f'up{{job="fnplane-{job}"}} == 1' for job in ("control", "operator", "agent", "workers")]
        unanswered = [*shown, *jobs, 'fnplane_http_request_seconds_count{operation="ready"}']

        def all_are_answered():
            with rig.home.entered():
                ok(function.call())
            assert failing.call("/raw", content=b"HTTP/1.1 500 No\r\ncontent-length: 0\r\n\r\n").status_code == 500
            ok(chat(model, stream=True))
            ok(up.plane.http.get(model.path))
            unanswered[:] = [query for query in unanswered if not ask(query)]
            return not unanswered

        try:
            until(all_are_answered)
        except AssertionError as error:
            error.add_note(f"These have no series: {unanswered}")
            raise
        for query in shown + alerting:
            _check_labels(query, ask)

        ours = ask('{job=~".+", __name__!~"(process|scrape)_.*|.*_created|up|ALERTS.*"}')
        exported = {series["__name__"] for series in ours}
        documented = set(re.findall(r"^\| `(\w+)`", (CHARTS.parent / "docs/metrics.md").read_text(), re.MULTILINE))
        assert not {re.sub("_(bucket|sum|count)$", "", name) for name in exported - documented} - documented


def _check_labels(query, ask):
    bare = re.sub(r"\[\w+\]|\b(and|unless)\b", "", _GROUPING.sub("by ()", query))
    selectors = _SELECTOR.findall(bare)
    assert selectors, query
    for metric, matchers in selectors:
        wanted = {*re.findall(r"(\w+)[=!]", matchers), *re.findall(r"\w+", " ".join(_GROUPING.findall(query)))}
        seen = ask(f"{metric}[1h]")
        assert any(wanted <= series.keys() for series in seen), f"No {metric} has {wanted}, for {query}"


@contextmanager
def _scraping(rig, up, found, collector, rules):
    """With the collector's own settings and rights. The plane is outside the cluster, so its targets are given."""
    access = [each for each in found if each["kind"] in ("ServiceAccount", "ClusterRole", "ClusterRoleBinding")]
    access = [{"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "monitoring"}}, *access]
    rig.cluster.kubectl(
        "apply",
        "--server-side",
        "-n",
        "monitoring",
        "-f",
        "-",
        input={"apiVersion": "v1", "kind": "List", "items": access},
    )
    login = {
        "api_server": "https://127.0.0.1:6443",
        "bearer_token": rig.cluster.kubectl("create", "token", "nvcf-observability", "-n", "monitoring").strip(),
        "tls_config": {"ca_file": str(rig.cluster.directory / "tls.crt")},
    }
    config = collector["receivers"]["prometheus"]["config"]
    jobs = {job["job_name"]: job for job in config["scrape_configs"]}
    for job in jobs.values():
        job["kubernetes_sd_configs"][0] |= login

    pod, name = (
        {"__meta_kubernetes_pod_container_port_name": "http"},
        "__meta_kubernetes_pod_label_app_kubernetes_io_name",
    )
    targets = [{"targets": [f"{each}.localhost"], "labels": pod | {name: each}} for each in SERVICES]
    jobs["fnplane-control"] |= {"static_configs": targets, "proxy_url": up.plane.url}

    def ask(query):
        return [each["metric"] for each in ok(http.get("/api/v1/query", params={"query": query}))["data"]["result"]]

    with (
        Scraper(config, rules) as scraper,
        httpx.Client(base_url=scraper.url, timeout=DEADLINE, trust_env=False) as http,
    ):
        yield ask
