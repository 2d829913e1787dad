"""Tests that usage records and recent stats match the calls that were made."""

import sqlite3
import time
from contextlib import closing

import httpx2 as httpx
import pytest

from tests.support.commands import Up
from tests.support.grpc_helpers import call_headers, grpc_urls_of
from tests.support.llms import chat, llm
from tests.support.plane import bearer, in_days, ok, refused
from tests.support.sharing import share, unshare
from tests.support.tasks import Task
from tests.support.teams import CALLER_SCOPES, Team
from tests.support.waiting import DEADLINE, until

USAGE = "/v2/nvcf/usage"
SINCE = {"from": in_days(-1)}
"""A query parameter that asks for the usage since a day ago.

By default a query covers only the current month, so it would miss a test's usage if the month ended during the test.
"""
TWO_GPUS = {"gpu": "H100", "instanceType": "NCP.GPU.H100_2x"}


def usage_total(function, field, path=USAGE, headers=None, **params):
    rows = ok(function.plane.http.get(path, params=SINCE | params, headers=headers))["usage"]
    return sum(row[field] for row in rows if row["functionVersionId"] == function.version_id)


def stats_of(function):
    (version,) = ok(function.plane.http.get(f"/v2/nvcf/stats/functions/{function.id}"))["versions"]
    return version


@pytest.mark.also_distributed
def test_each_call_is_counted_once_for_its_caller_and_gpu_time_for_the_owner(request, plane):
    function, model, friend, began = plane.probe(), llm(plane), Team(plane, scopes=CALLER_SCOPES), time.time()
    share(function, friend.id)
    task = Task.process(plane, "wait('go')", gpuSpecification=TWO_GPUS)
    ok(model.try_deploy())
    function.deploy(**TWO_GPUS)
    model.until_status("ACTIVE")
    held_from = time.time()

    ok(function.call())
    ok(function.call(headers=friend.headers))
    assert function.call("/raw", content=b"HTTP/1.1 500 Oops\r\ncontent-length: 0\r\n\r\n").status_code == 500
    refused(function.call(headers=bearer("nonsense")), 401, "neither an API key nor a well-formed token")
    pending = function.pexec(seconds=2, headers={"x-probe": '{"do": "hold"}'})
    assert pending.status_code == 202
    function.touch("go")
    ok(function.poll(pending))
    with httpx.Client(
        base_url=grpc_urls_of(request)[-1], headers=call_headers(function), timeout=DEADLINE, trust_env=False
    ) as session:
        ok(session.post("/mirror"))
        ok(session.post("/mirror"))
        waiting = function.call_soon()
        until(lambda: any(it["queued"] == 1 and it["inFlight"] >= 1 for it in stats_of(function)["points"]))
    ok(waiting.result())
    ok(chat(model))
    ok(chat(model, stream=True))

    until(lambda: usage_total(function, "requests") == 6)
    until(lambda: [usage_total(model, it) for it in ("requests", "inputTokens", "outputTokens")] == [2, 22, 58])
    for options in ({"headers": friend.headers}, {"path": f"/v2/nvcf/accounts/{friend.id}/usage"}):
        until(lambda options=options: usage_total(function, "requests", **options) == 1)
        assert usage_total(function, "gpuSeconds", **options) == 0
    assert usage_total(function, "requests", by="hour") == 6
    assert 2 * (time.time() - held_from) <= usage_total(function, "gpuSeconds") <= 2 * (time.time() - began)
    assert usage_total(model, "gpuSeconds") == 0
    until(lambda: [it for it in ok(plane.http.get(USAGE, params=SINCE))["tasks"] if it["taskId"] == task.id])
    narrow = bearer(plane.key("list_functions", resources=[("function", f"{model.id}/*")])["value"])
    seen = ok(plane.http.get(USAGE, params=SINCE, headers=narrow))
    assert ({it["functionId"] for it in seen["usage"]}, seen["tasks"]) == ({model.id}, [])

    stats = until(lambda: (it := stats_of(function))["calls"] == 7 and it["points"][-1]["instances"] == 1 and it)
    assert (stats["errors"], stats["points"][0]["p50Ms"]) == (1, None)
    assert 0 < stats["p50Ms"] <= stats["p95Ms"] > 900
    refused(friend.get(f"/v2/nvcf/stats/functions/{function.id}"), 404, "There is no function")
    refused(plane.http.get(f"/v2/nvcf/stats/functions/{function.id}?seconds=901"), 400, "seconds")
    refused(plane.http.get(USAGE, params={"from": "2030-01-02", "to": "2030-01-01"}), 400, "later than")
    refused(plane.http.get(USAGE, params={"by": "day"}), 400, "by")
    unshare(function)
    ok(plane.http.delete(f"/v2/nvcf/accounts/{friend.id}"), 204)
    assert usage_total(function, "requests", f"/v2/nvcf/accounts/{friend.id}/usage") == 1


@pytest.mark.slow
def test_a_graceful_restart_loses_no_usage_and_counts_none_twice(tmp_path):
    with Up(tmp_path, "--fake-gpus", "H100=8") as up:
        function = up.plane.probe()
        began = time.time()
        function.deploy(**TWO_GPUS, minInstances=4, maxInstances=4)
        before = usage_total(function, "gpuSeconds")
        for _ in range(10):
            ok(function.call())
        up.stop()
        stopped_at = time.time()
        with closing(sqlite3.connect(up.data_dir / "store.db")) as store:
            assert store.execute("SELECT claims FROM icms_ledger").fetchall() == [("{}",)]
        time.sleep(1)  # This downtime is the input under test: it must not be counted as GPU time.
        down_for = time.time() - stopped_at
        up.start()
        ok(function.call())
        until(lambda: usage_total(function, "requests") == 11)
        assert before < usage_total(function, "gpuSeconds") <= 8 * (time.time() - began - down_for)
        up.stop()
