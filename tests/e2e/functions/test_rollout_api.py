"""Tests of the rollout routes. The test plays the cluster's agent, so it decides when each instance starts or stops."""

from uuid import uuid4

import pytest

from tests.support.fake_agent import FakeCluster
from tests.support.plane import CONTAINER, Function, bearer, ok, refused
from tests.support.waiting import until

pytestmark = pytest.mark.also_distributed

PATH = "/v2/nvcf/rollouts"


class Rollouts:
    """Rolls out one function, with a random name, on a cluster that the test controls."""

    def __init__(self, plane):
        self.plane, self.cluster, self.name = plane, FakeCluster(plane), f"f{uuid4().hex[:8]}"

    def request(self, tag, minimum=1, **fields):
        spec = {"gpu": self.cluster.gpu, "instanceType": f"T.{self.cluster.gpu}_1x", "maxInstances": 9}
        function = CONTAINER | {"name": self.name, "containerImage": f"registry.example/a:{tag}"} | fields
        return {"function": function, "deploymentSpecifications": [spec | {"minInstances": minimum}]}

    def post(self, body, path="", **headers):
        return self.plane.http.post(PATH + path, json=body, headers=headers)

    def start(self, body, **headers):
        return ok(self.post(body, **headers), 202)["rollout"]

    def get(self, rollout):
        return ok(self.plane.http.get(f"{PATH}/{rollout['id']}"))["rollout"]

    def run(self, rollout, status="SUCCEEDED"):
        """Start and stop instances as they are assigned, until the rollout has this status."""

        def step():
            for assignment in self.cluster.assignments():
                if state := {"PENDING": "RUNNING", "TERMINATING": "ENDED"}.get(assignment["state"]):
                    self.cluster.report(assignment, state)
            return (latest := self.get(rollout))["status"] == status and latest

        return until(step)

    def roll_back(self, rollout, **fields):
        return self.start({"action": "ROLLBACK", "functionId": rollout["functionId"]} | fields)

    def scale(self, version, **bounds):
        deployment = version.deployment()
        path = f"/v2/nvcf/deployments/{deployment['deploymentId']}/gpu-specifications/"
        ok(self.plane.http.patch(path + deployment["deploymentSpecifications"][0]["gpuSpecificationId"], json=bounds))

    def versions(self):
        functions = ok(self.plane.http.get("/v2/nvcf/functions"))["functions"]
        return [Function(self.plane, it, None) for it in functions if it["name"] == self.name]


@pytest.fixture
def rollouts(plane):
    yield (rollouts := Rollouts(plane))
    plane.functions += rollouts.versions()


def test_of_many_first_deploys_at_once_one_starts_and_the_others_name_it(rollouts):
    responses = list(rollouts.plane.threads.map(rollouts.post, [rollouts.request(tag) for tag in range(8)]))
    (started,) = (it.json()["rollout"] for it in responses if it.status_code == 202)
    for response in (it for it in responses if it.status_code != 202):
        refused(response, 409, f"Rollout {started['id']} of {rollouts.name} is in progress")
    assert ok(rollouts.post(rollouts.request(9), "/plan"))["plan"]["blockedBy"] == started["id"]
    rollouts.run(started)
    assert [it.version_id for it in rollouts.versions()] == [started["versionId"]]


def test_requests_with_one_idempotency_key_run_once(rollouts):
    def start(tag):
        return rollouts.post(rollouts.request(tag), **{"idempotency-key": rollouts.name})

    (id,) = {ok(it, 202)["rollout"]["id"] for it in rollouts.plane.threads.map(start, [1] * 6)}
    first = rollouts.run({"id": id})
    second = rollouts.run(rollouts.start(rollouts.request(2)))
    assert ok(start(1), 202)["rollout"] == first
    refused(start(3), 400, f"used for another request, which started rollout {id}")
    assert [it.registered["status"] for it in rollouts.versions()] == ["INACTIVE", "ACTIVE"]
    listed = ok(rollouts.plane.http.get(PATH, params={"functionId": first["functionId"]}))["rollouts"]
    assert listed == [second, first]


def test_a_plan_changes_nothing_and_a_refused_version_leaves_the_canary_alone(rollouts):
    plan = ok(rollouts.post(rollouts.request(1), "/plan"))["plan"]
    assert (plan["steps"][0], rollouts.versions()) == ("Register a new version", [])
    assert rollouts.run(rollouts.start(rollouts.request(1)))["steps"] == plan["steps"]

    canary = rollouts.run(rollouts.start(rollouts.request(2) | {"canary": 5}), "CANARY")
    missing = {"bundle": {"digest": "0" * 64}, "containerArgs": "python main.py"}
    refused(rollouts.post(rollouts.request(3, **missing)), 400, "bundle.digest")
    assert (rollouts.get(canary), len(rollouts.versions())) == (canary, 2)
    assert ok(rollouts.post(None, f"/{canary['id']}/promote"))["rollout"]["status"] == "RUNNING"
    rollouts.run(canary)
    refused(rollouts.post(None, f"/{canary['id']}/abandon"), 409, "is SUCCEEDED")


def test_a_name_that_fits_twins_is_refused_with_their_ids(rollouts):
    twins = [rollouts.plane.register(CONTAINER | {"name": rollouts.name}) for _ in range(2)]
    detail = refused(rollouts.post(rollouts.request(1)), 409, "Several functions")["detail"]
    assert all(twin.id in detail for twin in twins)
    renaming = rollouts.request(1, name="other") | {"functionId": twins[1].id}
    refused(rollouts.post(renaming), 400, f"is named {rollouts.name}, not other")
    assert rollouts.run(rollouts.start(rollouts.request(1) | {"functionId": twins[1].id}))["functionId"] == twins[1].id


def test_a_failed_change_in_place_is_undone_whole(rollouts):
    rollouts.run(rollouts.start(rollouts.request(1, tags=["old"])))
    failed = rollouts.run(
        rollouts.start(rollouts.request(1, 9, tags=["new"], rateLimit={"rateLimit": "1-S"})), "FAILED"
    )
    assert "no spare GPUs" in failed["message"]
    (version,) = rollouts.versions()
    assert (version.registered["tags"], "rateLimit" in version.registered) == (["old"], False)
    assert version.deployment()["deploymentSpecifications"][0]["minInstances"] == 1


@pytest.mark.parametrize(("change", "cause"), [("deployment_path", "undeployed it"), ("path", "has been deleted")])
def test_a_version_that_is_removed_while_it_starts_fails_its_rollout(rollouts, change, cause):
    rollouts.run(rollouts.start(rollouts.request(1)))
    attempt = rollouts.start(rollouts.request(2))
    until(lambda: rollouts.get(attempt).get("waitingFor"))
    old, new = rollouts.versions()
    assert rollouts.plane.http.delete(getattr(new, change)).is_success
    assert cause in rollouts.run(attempt, "FAILED")["message"]
    assert old.deployment()["functionStatus"] == "ACTIVE"


def test_the_new_version_takes_over_from_an_old_one_that_is_deleted_meanwhile(rollouts):
    rollouts.run(rollouts.start(rollouts.request(1)))
    rollout = rollouts.start(rollouts.request(2))
    until(lambda: rollouts.get(rollout).get("waitingFor"))
    old, new = rollouts.versions()
    assert rollouts.plane.http.delete(old.path).is_success
    assert "takes all calls" in rollouts.run(rollout)["message"]
    assert new.deployment()["functionStatus"] == "ACTIVE"


def test_a_version_that_is_scaled_down_while_it_starts_fails_its_rollout(rollouts):
    rollouts.run(rollouts.start(rollouts.request(1)))
    attempt = rollouts.start(rollouts.request(2, 2))
    until(lambda: rollouts.get(attempt).get("waitingFor"))
    old, new = rollouts.versions()
    rollouts.scale(new, minInstances=0, maxInstances=1)
    assert "Somebody else has scaled it" in rollouts.run(attempt, "FAILED")["message"]
    assert old.deployment()["functionStatus"] == "ACTIVE"


def test_a_warm_version_does_not_expire_while_a_rollback_waits_for_it(rollouts):
    first = rollouts.run(rollouts.start(rollouts.request(1)))
    rollouts.run(rollouts.start(rollouts.request(2) | {"keepWarm": "PT1H"}))
    old, _ = rollouts.versions()
    rollouts.scale(old, minInstances=2)
    rollback = rollouts.roll_back(first)
    until(lambda: rollouts.get(rollback).get("waitingFor"))
    assert "warmUntil" not in old.deployment()
    assert rollouts.run(rollback)["versionId"] == first["versionId"]


def test_a_plan_that_must_wait_is_not_refused_for_a_state_that_is_about_to_change(rollouts):
    first, canary = rollouts.start(rollouts.request(1)), rollouts.request(2) | {"canary": 5}
    plan = ok(rollouts.post(canary, "/plan"))["plan"]
    assert (plan["blockedBy"], "none serves" in plan["message"]) == (first["id"], True)
    rollouts.run(first)
    rollouts.run(rollouts.start(canary), "CANARY")


@pytest.mark.parametrize("ending", ["FAILED", "ABANDONED", "SUPERSEDED"])
def test_a_canary_goes_back_on_trial_if_the_rollout_that_took_over_is_undone(rollouts, ending):
    rollouts.run(rollouts.start(rollouts.request(1)))
    canary = rollouts.run(rollouts.start(rollouts.request(2) | {"canary": 5, "auto": "PT1H"}), "CANARY")
    attempt = rollouts.start(rollouts.request(3, 9 if ending == "FAILED" else 1))
    if ending != "FAILED":
        until(lambda: rollouts.get(attempt).get("waitingFor"))
        ok(rollouts.post(None, f"/{attempt['id']}/abandon"))
    if ending == "SUPERSEDED":  # A rollback takes over the undoing, which waits for the instance to stop.
        until(lambda: "finishing calls" in rollouts.get(attempt).get("waitingFor", ""))
        attempt, ending = rollouts.roll_back(canary), "SUCCEEDED"
    ended = rollouts.run(attempt, ending)

    resumed = ok(rollouts.plane.http.get(PATH, params={"functionId": canary["functionId"]}))["rollouts"][0]
    assert (resumed["status"], resumed["versionId"]) == ("CANARY", canary["versionId"])
    assert "takes 5% of the calls. It is promoted after 1h" in resumed["message"]
    assert f"on trial again, in rollout {resumed['id']}" in ended["message"]
    ok(rollouts.post(None, f"/{resumed['id']}/promote"))
    assert "takes all calls" in rollouts.run(resumed)["message"]
    assert [it.registered["status"] for it in rollouts.versions()] == ["INACTIVE", "ACTIVE", "INACTIVE"]
    assert rollouts.get(attempt) == ended


def test_a_canary_without_the_gpus_for_its_promotion_is_named_and_can_be_put_on_trial_again(rollouts):
    rollouts.run(rollouts.start(rollouts.request(1)))
    request = rollouts.request(2, 9) | {"canary": 5}
    canary = rollouts.run(rollouts.start(request), "CANARY")
    ok(rollouts.post(None, f"/{canary['id']}/promote"))
    failed = rollouts.run(canary, "FAILED")
    assert f"Version {canary['versionId'][:8]} is still a canary, but nothing judges it" in failed["message"]
    assert rollouts.run(rollouts.start(request), "CANARY")["versionId"] == canary["versionId"]


@pytest.mark.parametrize("options", [{}, {"canary": 50}])
def test_a_new_version_starts_on_the_next_specification_if_the_preferred_one_is_full(rollouts, options):
    full = FakeCluster(rollouts.plane, capacity=1)
    full.run()
    preferred = {"gpu": full.gpu, "instanceType": f"T.{full.gpu}_1x", "minInstances": 0, "maxInstances": 2}

    def request(tag, **fields):
        request = rollouts.request(tag, 0)
        (fallback,) = request["deploymentSpecifications"]
        return request | {"deploymentSpecifications": [fallback | {"preferredOrder": 2}, preferred | fields]}

    rollouts.run(rollouts.start(request(1)))
    rollouts.run(rollouts.start(request(2) | options), "CANARY" if options else "SUCCEEDED")
    specs = rollouts.versions()[1].deployment()["deploymentSpecifications"]
    assert [spec["minInstances"] for spec in specs] == [0, 0]
    # A minimum that the request itself sets is not moved.
    assert "no spare GPUs" in rollouts.run(rollouts.start(request(3, minInstances=1)), "FAILED")["message"]


def test_a_rollback_that_takes_over_and_is_undone_leaves_no_attempt_running(rollouts):
    first, second, _ = (rollouts.run(rollouts.start(rollouts.request(tag))) for tag in range(3))
    rollback = rollouts.roll_back(first, versionId=second["versionId"])
    for fields in ({"versionId": first["versionId"]}, {}):
        until(lambda: rollouts.get(rollback).get("waitingFor"))  # noqa: B023
        rollback = rollouts.roll_back(first, **fields)
        assert rollback["versionId"] == first["versionId"]
    until(lambda: rollouts.get(rollback).get("waitingFor"))
    ok(rollouts.post(None, f"/{rollback['id']}/abandon"))
    rollouts.run(rollback, "ABANDONED")
    assert [it.registered["status"] for it in rollouts.versions()] == ["INACTIVE", "INACTIVE", "ACTIVE"]


def test_a_second_undeploy_also_waits_for_the_instances_to_stop(rollouts):
    request = {"action": "UNDEPLOY", "functionId": rollouts.run(rollouts.start(rollouts.request(1)))["functionId"]}
    first = rollouts.start(request)
    until(lambda: rollouts.get(first).get("waitingFor"))
    second = rollouts.start(request)
    assert [step.split()[0] for step in second["steps"]] == ["Drain"]
    rollouts.run(second)


def test_a_key_needs_the_scopes_and_the_resources_that_the_rollout_uses(rollouts):
    first = rollouts.run(rollouts.start(rollouts.request(1)))

    def key(*scopes, **options):
        return bearer(rollouts.plane.key("deploy_function", *scopes, **options)["value"])

    refused(rollouts.post(rollouts.request(2), **key()), 403, "register_function")
    refused(rollouts.post(rollouts.request(1, tags=["a"]), **key("register_function")), 403, "update_function")
    process = rollouts.request(2, containerImage="process:///", containerArgs="true")
    refused(rollouts.post(process, **key("register_function")), 403, "run_process")
    other = key("register_function", resources=[("function", f"{uuid4()}/*")])
    refused(rollouts.post(rollouts.request(2), **other), 403, "do not cover")
    refused(rollouts.plane.http.get(f"{PATH}/{first['id']}", headers=other), 403, "do not cover")
    assert ok(rollouts.plane.http.get(PATH, headers=other))["rollouts"] == []
    own = key("register_function", resources=[("function", f"{first['functionId']}/*")])
    rollouts.run(rollouts.start(rollouts.request(2), **own))


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"canary": 5, "replace": True}, "give one"),
        ({"auto": "PT1M"}, "needs canary"),
        ({"canary": 5}, "none serves"),
        ({"canery": 5}, "canery"),
        ({"action": "ROLLBACK"}, "cannot be given with the action ROLLBACK"),
        ({"function": None}, "either function or versionId"),
        ({"keepSecrets": ["TOKEN"]}, "has no secret TOKEN"),
        (
            {"deploymentSpecifications": [{"gpu": "X", "instanceType": "X", "minInstances": 0, "maxInstances": 1}]},
            "no cluster offers",
        ),
    ],
)
def test_an_impossible_request_is_refused_before_anything_is_stored(rollouts, fields, reason):
    refused(rollouts.post(rollouts.request(1) | fields), 400, reason)
    assert rollouts.versions() == []
