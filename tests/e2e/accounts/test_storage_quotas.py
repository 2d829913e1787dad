"""Tests of the quotas on what an account stores: assets, tasks' output files and API keys."""

import pytest

from tests.support.assets import ASSETS, create_asset
from tests.support.commands import Up
from tests.support.plane import ok, refused
from tests.support.tasks import Task
from tests.support.teams import Team
from tests.support.waiting import until

QUOTA = "maxStorageBytesAllowed"


@pytest.mark.also_distributed
def test_assets_fill_the_storage_quota_exactly_and_deleting_frees_it(plane):
    team = Team(plane)
    team.limit(**{QUOTA: 1000})
    first, second = (create_asset(plane, headers=team.headers) for _ in range(2))

    def upload(asset, size, *, declared=True):
        return plane.anonymous.put(asset["uploadUrl"], content=bytes(size) if declared else iter([bytes(size)]))

    ok(upload(first, 600, declared=False))
    for declared in (True, False):
        refused(upload(second, 401, declared=declared), 413, QUOTA)
    ok(upload(first, 100))
    ok(upload(second, 900))
    refused(upload(first, 1), 413, "take 1,000 bytes")
    create_asset(plane, bytes(2000))  # Another account has its own quota.
    ok(team.send("DELETE", f"{ASSETS}/{second['assetId']}"), 204)
    ok(upload(first, 900))


@pytest.fixture(scope="module")
def strict(tmp_path_factory):
    with Up(tmp_path_factory.mktemp("quotas"), max_assets=2, asset_seconds=4, max_keys=2) as up:
        yield up.plane


@pytest.mark.slow
def test_the_number_of_assets_is_limited_until_they_expire(strict):
    def create():
        return strict.http.post(ASSETS, json={"contentType": "a/b", "description": "an input"})

    refused(until(lambda: (response := create()).is_error and response), 400, "FNPLANE_MAX_ASSETS")
    until(lambda: create().is_success)


@pytest.mark.slow
def test_the_number_of_keys_is_limited_across_their_owners(strict):
    key, _ = strict.key("invoke_function"), strict.key("invoke_function")
    with pytest.raises(AssertionError, match="FNPLANE_MAX_KEYS"):
        strict.key("invoke_function")
    ok(strict.http.delete(f"/v1/keys/{key['id']}", headers=key["headers"]), 204)
    strict.key("invoke_function")


@pytest.mark.slow
def test_task_files_over_the_quota_are_stored_once_another_task_is_deleted(strict):
    ok(strict.http.patch("/v2/nvcf/accounts/nvcf-default", json={QUOTA: 15_000}))
    program = "(results / 'model').write_bytes(os.urandom(10_000))"
    first = Task.process(strict, program)
    assert list(first.files()) == ["model"]
    second = Task.process(strict, program)
    until(lambda: QUOTA in second.get().get("resultsError", ""))
    ok(strict.http.delete(first.path), 204)
    assert list(second.files()) == ["model"]
