"""Finds the child processes of a server that runs with `--workers`, and connects to chosen replicas."""

from contextlib import suppress

import httpx2 as httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from fnplane_core.processes import is_running
from tests.support.waiting import DEADLINE, until


def children_of(daemon):
    """Return a server's live child processes, by names such as `agent` and `invocation replica 1`."""
    found = {}
    for process in psutil.Process(daemon.process.pid).children():
        with suppress(psutil.Error):
            if "fnplane_launcher.processes.child" in (words := process.cmdline()):
                found[words[5]] = process
    return found


def replica(daemon, number):
    return children_of(daemon).get(f"invocation replica {number}")


def is_listening(process, port):
    with suppress(psutil.Error):
        return any(it.status == psutil.CONN_LISTEN and it.laddr.port == port for it in process.net_connections())
    return False


def until_gone(processes):
    until(lambda: not any(is_running(process.pid) for process in processes))


def client_ports(process):
    """Return the client's port of each TCP connection that a process has accepted."""
    return {connection.raddr.port for connection in process.net_connections("tcp") if connection.raddr}


def client_of(process, url, **options):
    """Return an HTTP client whose one keep-alive connection to `url` was accepted by `process`."""

    def connect():
        limits = httpx.Limits(max_connections=1, keepalive_expiry=None)
        client = httpx.Client(base_url=url, timeout=DEADLINE, trust_env=False, limits=limits, **options)
        port = client.get("/info").extensions["network_stream"].get_extra_info("client_addr")[1]
        return client if port in client_ports(process) else client.close()

    return until(connect, every=0.001)


def metric_total(response, name, **labels):
    """Return the sum of a scrape's samples that have this name and these labels."""
    assert response.status_code == 200, response.text
    samples = [sample for family in text_string_to_metric_families(response.text) for sample in family.samples]
    return sum(it.value for it in samples if it.name == name and labels.items() <= it.labels.items())
