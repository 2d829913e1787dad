"""Runs a real Prometheus in place of the observability chart's collector, with the same settings and permissions."""

import json
from contextlib import contextmanager

import httpx2 as httpx

from tests.support.kubernetes.stack import as_list
from tests.support.plane import ok
from tests.support.servers.prometheus import PrometheusServer
from tests.support.waiting import DEADLINE


class _Scraper(PrometheusServer):
    def __init__(self, config, rules):
        super().__init__()
        (self.directory / "rules.yml").write_text(json.dumps(rules))
        self._config = config | {"rule_files": ["rules.yml"]}

    def _command(self):
        command = super()._command()
        (self.directory / "prometheus.yml").write_text(json.dumps(self._config))
        return command


def jobs_of(collector):
    return {job["job_name"]: job for job in collector["receivers"]["prometheus"]["config"]["scrape_configs"]}


@contextmanager
def prometheus(cluster, manifests, collector, rules=None):
    """Run Prometheus, and yield a function that returns the labels of each series that a query matches.

    `manifests` are the rendered objects of the observability chart. The service account and its role are created from
    them, so that Prometheus has the same permissions as the chart's collector.
    """
    access = [each for each in manifests if each["kind"] in ("ServiceAccount", "ClusterRole", "ClusterRoleBinding")]
    access = [{"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "monitoring"}}, *access]
    cluster.kubectl("apply", "--server-side", "-n", "monitoring", "-f", "-", input=as_list(access))
    api_access = {
        "api_server": "https://127.0.0.1:6443",
        "bearer_token": cluster.kubectl("create", "token", "nvcf-observability", "-n", "monitoring").strip(),
        "tls_config": {"ca_file": str(cluster.directory / "tls.crt")},
    }
    for job in jobs_of(collector).values():
        job["kubernetes_sd_configs"][0] |= api_access

    def run_query(query):
        return [each["metric"] for each in ok(http.get("/api/v1/query", params={"query": query}))["data"]["result"]]

    with (
        _Scraper(collector["receivers"]["prometheus"]["config"], rules or {"groups": []}) as scraper,
        httpx.Client(base_url=scraper.url, timeout=DEADLINE, trust_env=False) as http,
    ):
        yield run_query
