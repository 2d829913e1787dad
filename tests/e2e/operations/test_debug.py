"""Tests of the profiling routes under `/debug`."""

import pytest

from tests.support.commands import Up
from tests.support.plane import bearer, ok, refused
from tests.support.waiting import until


def test_debug_routes_are_off_by_default(plane):
    refused(plane.http.get("/debug/stacks"), 404, "There is no route GET /debug/stacks")


@pytest.mark.slow
def test_an_admin_takes_one_profile_at_a_time(tmp_path):
    with Up(tmp_path, debug_routes=True) as up:
        plane = up.plane
        key = bearer(plane.key("list_functions")["value"])
        for host in ("api", "api-keys", "sis", "ess", "invocation"):
            host_header = {"host": f"{host}.localhost"}
            assert "in _run_worker" in ok(plane.http.get("/debug/stacks", headers=host_header)).decode()
            reason = "needs the scope account_setup" if host in ("api", "invocation") else "not an API key"
            for path in ("stacks", "cpu", "heap"):
                refused(plane.anonymous.get(f"/debug/{path}", headers=host_header), 401, "Send an API key or a token")
                refused(plane.anonymous.get(f"/debug/{path}", headers=host_header | key), 403, reason)
        refused(plane.http.get("/debug/cpu?seconds=61"), 400, "seconds")

        def profile(path):
            """Request two profiles at once, assert that one gets a 409, and return the other.

            Return an empty string if the two requests did not overlap.
            """
            futures = [plane.threads.submit(plane.http.get, path) for _ in range(2)]
            while not all(it.done() for it in futures):
                ok(plane.http.get("/v2/nvcf/functions"))
            taken, second = sorted((it.result() for it in futures), key=lambda response: response.status_code)
            if second.is_success:
                return ""
            refused(second, 409, "Another profile")
            return taken.raise_for_status().text

        # On a busy machine few requests are served during a profile, and the sampler can miss them, so retry.
        until(lambda: "fnplane_api/functions/" in profile("/debug/cpu?seconds=3"))
        until(lambda: ".py:" in profile("/debug/heap?seconds=2"))
        assert ok(plane.http.get("/debug/cpu?seconds=0.1&format=speedscope"))["profiles"]
        up.stop()
