"""Tests of the parts of `--workers`: summed metrics, shared ports, and the supervision of a child."""

import logging
import socket

import psutil
import pytest
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from fnplane_contracts.errors import Misconfigured
from fnplane_core.server.listeners import bind
from fnplane_launcher.processes import ports, supervision
from fnplane_launcher.processes.metrics import MetricsSum
from fnplane_launcher.processes.supervision import Child
from tests.support.waiting import eventually

LABEL = 'a "quoted" name\n} 7'


def scrape(calls=None, queued=0):
    registry = CollectorRegistry()
    Gauge("queued", "Calls queued", registry=registry).set(queued)
    counter = Counter("calls", "Calls made", ["name"], registry=registry)
    latency = Histogram("latency", "Seconds", buckets=[1], registry=registry)
    for _ in range(calls or 0):
        counter.labels(LABEL).inc()
        latency.observe(0.5)
    return generate_latest(registry).decode()


def values(text):
    families = text_string_to_metric_families(text)
    return {(it.name, *it.labels.values()): it.value for family in families for it in family.samples}


def test_counters_histograms_and_gauges_are_summed_and_creation_times_are_not():
    first = scrape(2, queued=1)
    summed = values(MetricsSum().add({"a": first, "b": scrape(3, queued=4)}))
    assert (summed["calls_total", LABEL], summed["queued",]) == (5, 5)
    assert (summed["latency_bucket", "1.0"], summed["latency_count",], summed["latency_sum",]) == (5, 5, 2.5)
    assert summed["latency_created",] == values(first)["latency_created",]


def test_a_counter_never_falls_and_is_dropped_an_hour_after_its_last_process():
    now = 0
    metrics = MetricsSum(lambda: now)

    def add(**scrapes):
        summed = values(metrics.add(scrapes))
        return summed.get(("calls_total", LABEL)), summed["queued",]

    assert add(a=scrape(2, 1), b=scrape(3, 1)) == (5, 2)
    assert add(a=None, b=scrape(4, 1)) == (6, 2), "A process that does not respond keeps its values."
    assert add(a=scrape(3, 1), b=scrape(4, 1)) == (7, 2)
    assert add(b=scrape(4, 1)) == (7, 1), "A process has ended."
    assert add(b=scrape(), c=scrape(1)) == (8, 0), "One has dropped the series, and another has started."
    assert add(b=scrape(2), c=scrape(1)) == (10, 0)
    assert add(b=scrape(1), c=scrape(1)) == (11, 0), "One has dropped the series and begun it again."
    now = 3601
    assert add(b=scrape()) == (None, 0)


def test_a_shared_port_is_held_while_no_process_listens():
    with bind("127.0.0.1", 0) as listener, ports.share(listener) as holder:
        port = ports.SharedPort(holder.family, holder.getsockname())
        with port.listen(), port.listen():
            listener.close()
            socket.create_connection(port.address).close()
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(port.address)
        with pytest.raises(Misconfigured, match="in use"):
            bind(*port.address)
        port.listen().close()


CHILD = """
import os
from contextlib import asynccontextmanager
from pathlib import Path

from fnplane_contracts.errors import Misconfigured

@asynccontextmanager
async def running(directory, listener):
    if (directory / "broken").exists():
        raise Misconfigured("It is broken.")
    (directory / "pid").write_text(str(os.getpid()))

    async def drain():
        return "drained"

    yield drain
"""


@pytest.mark.slow
async def test_a_hung_child_is_replaced_with_growing_delays_until_one_starts(tmp_path, monkeypatch, caplog):
    (tmp_path / "sample_child.py").write_text(CHILD)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(supervision, "_STABLE_SECONDS", 3600)
    caplog.set_level(logging.ERROR)
    async with Child("sample", "sample", "sample_child", []).running() as child:
        await child.start(tmp_path)
        hung = psutil.Process(int((tmp_path / "pid").read_text()))
        (tmp_path / "broken").touch()
        hung.suspend()
        with monkeypatch.context() as impatient:
            impatient.setattr(supervision, "_HUNG_SECONDS", 1)
            await eventually(lambda: "It is broken. A new sample starts in 0.4 s." in caplog.text)
        assert "has not responded" in caplog.text
        assert not hung.is_running()
        (tmp_path / "broken").unlink()
        await eventually(lambda: child.forwarder)
        replacement = psutil.Process(int((tmp_path / "pid").read_text()))
        assert await child.drain() == "drained"
    assert not replacement.is_running()
