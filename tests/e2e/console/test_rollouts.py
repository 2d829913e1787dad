"""Tests of deploying, rolling back and undeploying from the console, in a real Chromium."""

import shlex
import socket
import sys

import pytest

from tests.support.bundles import Bundle
from tests.support.commands import Up
from tests.support.llms import llm
from tests.support.plane import CPU, PROBE, ok, refused
from tests.support.summaries import summary, until_summary
from tests.support.waiting import until

pytestmark = [pytest.mark.real, pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def collector():
    """The address of a socket that stands in for a telemetry collector."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield f"127.0.0.1:{server.getsockname()[1]}"


@pytest.fixture(scope="module")
def up(tmp_path_factory, collector):
    with Up(tmp_path_factory.mktemp("console"), "--fake-gpus", "H100=4", allowed_hosts=collector) as up:
        yield up
        up.stop()


@pytest.fixture
def tab(up):
    from tests.support.browser import chromium

    with chromium() as tab:
        tab.page.goto(up.until_output_matches(r"The console is at (\S+)\.")[1])
        tab.press("Continue as local admin")
        tab.visit("Functions")
        yield tab


def rollouts(function):
    return ok(function.plane.http.get("/v2/nvcf/rollouts", params={"functionId": function.id}))["rollouts"]


def start(tab, function, label="Start rollout"):
    """Confirm the plan in the open dialog, and wait until its rollout has started."""
    count = len(rollouts(function))
    tab.page.locator("dialog[open]").wait_for()
    tab.press(label)
    until(lambda: len(rollouts(function)) > count)


def until_rollout(function, status):
    until(lambda: rollouts(function)[0]["status"] == status)
    return rollouts(function)[0]


def new_version(tab, function, fields):
    tab.press("New version")
    tab.expect_heading("Deploy a new version")
    tab.page.locator("details").evaluate("(it) => (it.open = true)")
    tab.fill(fields)
    tab.press("Deploy")
    start(tab, function)


def environment(function):
    return ok(function.call())["environment"]


def test_versions_are_tried_promoted_and_rolled_back_with_their_secrets(up, tab):
    secrets = [{"name": "TOKEN", "value": "first"}, {"name": "file-only", "value": "kept"}]
    function = up.plane.probe(name="shop", secrets=secrets, secretEnvironment=["TOKEN"]).deploy()
    tab.press("shop")
    tab.expect_text("/f/shop/inspect", "In the secrets file")

    new_version(tab, function, {"Arguments": shlex.join([sys.executable, "-c", "exit('<b>no weights')"])})
    tab.expect_text("<b>no weights")
    until_rollout(function, "FAILED")
    assert environment(function)["NVCF_FUNCTION_VERSION_ID"] == function.version_id

    new_version(tab, function, {"Environment": "COLOUR=red", "Canary percent": 20})
    tab.expect_text("80%")
    tab.press("Change share")
    tab.fill({"Canary percent": 60, "Promote after minutes": 30})
    start(tab, function, "Save")
    tab.expect_text("40%")
    assert until_rollout(function, "CANARY")["options"] == {"canary": 60, "auto": "PT30M", "replace": False}
    tab.press("Abandon")
    tab.press("Abandon")
    until_rollout(function, "ABANDONED")

    new_version(tab, function, {"Environment": "COLOUR=blue", "Secrets": "EXTRA=more", "Canary percent": 20})
    tab.press("Promote")
    tab.press("Promote")
    until_rollout(function, "SUCCEEDED")
    seen = ok(function.call())
    assert seen["environment"].items() >= {"COLOUR": "blue", "TOKEN": "first", "EXTRA": "more"}.items()
    assert seen["secrets"] == {"TOKEN": "first", "file-only": "kept", "EXTRA": "more"}

    tab.press("Set a secret")
    tab.fill({"Name": "TOKEN", "Value": "second"})
    tab.press("Save")
    until(lambda: environment(function)["TOKEN"] == "second")

    tab.press("Roll back")
    start(tab, function, "Roll back")
    until_rollout(function, "SUCCEEDED")
    assert environment(function).items() >= {"NVCF_FUNCTION_VERSION_ID": function.version_id, "TOKEN": "second"}.items()
    tab.press("History")
    tab.expect_text("Abandoned", "Superseded", "Failed")


def test_no_action_stops_a_serving_function_without_saying_so(up, tab):
    good = up.plane.probe(name="bank").deploy()
    broken = up.plane.probe(name="bank", version_of=good, files=["broken"]).deploy(minInstances=0)
    ok(up.plane.http.put(f"/v2/nvcf/traffic/functions/{good.id}", json={"weights": {good.version_id: 100}}))

    tab.press("Deploy a function")
    tab.fill({"Name": "bank", "Image": f"process://{broken.directory}", "Arguments": "true"})
    tab.press("Deploy")
    tab.expect_text("There is already a function named bank")

    tab.press("Cancel")
    tab.press("bank")
    tab.press("Split traffic")
    tab.fill({f"Percent for {broken.version_id[:8]}": 100})
    tab.press("Save")
    tab.expect_text("No version with a share is ready")
    tab.fill({f"Percent for {broken.version_id[:8]}": 10})
    tab.press("Save")
    tab.expect_text("100%, set to 90%", "0%, set to 10%")

    tab.press(good.version_id[:8])
    for action in ("Undeploy", "Delete"):
        tab.expect_heading(f"bank {good.version_id[:8]}")
        tab.press(action)
        tab.expect_text("no other is ready to take them")
        tab.press("Close")

    tab.press("bank")
    tab.press("Deploy")
    tab.expect_heading(f"Deploy version {broken.version_id[:8]}")
    tab.press("Deploy")
    start(tab, good)
    until_rollout(good, "FAILED")
    ok(good.call())

    tab.press(broken.version_id[:8])
    tab.press("Delete")
    tab.page.locator("dialog[open]").wait_for()
    tab.press("Delete")
    tab.expect_heading("Functions")
    assert [it["versionId"] for it in summary(good)["versions"]] == [good.version_id]
    ok(good.call())

    tab.press("bank")
    tab.press("Undeploy")
    tab.expect_text("bank stops serving")
    start(tab, good, "Undeploy")
    tab.expect_text("Calls are refused. It is not deployed.")
    until_summary(good, "NOT_DEPLOYED", "REFUSED")
    refused(good.call(), 404, good.id)


def test_new_version_of_a_folder_keeps_its_bundle(up, tab):
    bundle = Bundle({"main.py": PROBE.read_text()}).upload(up.plane.http)
    definition = {"name": "folder", "inferenceUrl": "/inspect"} | bundle.program(image="process://")
    function = up.plane.register(definition).deploy()
    tab.press("folder")
    new_version(tab, function, {"Environment": "COLOUR=green"})
    rollout = until_rollout(function, "SUCCEEDED")
    assert (rollout["changes"], environment(function)["COLOUR"]) == (["containerEnvironment"], "green")


def test_new_version_differs_only_in_what_was_edited(up, tab, collector):
    telemetry = {"endpoint": f"http://{collector}", "protocol": "HTTP", "provider": "OTEL_COLLECTOR"}
    telemetry |= {"types": ["TRACES"], "secret": {"name": "collector", "value": "key"}}
    telemetry_id = ok(up.plane.http.post("/v2/nvcf/telemetries", json=telemetry))["telemetry"]["telemetryId"]
    model = llm(
        up.plane,
        config={"tokenRateLimit": "1000-M"},
        llmInvocationConfig={"priority": {"defaultPriority": 3}},
        rateLimit={"rateLimit": "50-S", "exemptedNcaIds": ["lab"]},
        telemetries={"tracesTelemetryId": telemetry_id},
        tags=["a"],
        name="model",
        environment={"FIRST": "", "LINES": "a\nb", "LAST": " = "},
    )
    program = f"import runpy\nrunpy.run_path({str(PROBE)!r}, run_name='__main__')\n"
    script = up.plane.probe(name="script", containerArgs=shlex.join([sys.executable, "-S", "-c", program]))
    for function in (model, script):
        function.deploy(minInstances=0)
        tab.visit("Functions")
        tab.press(function.registered["name"])
        tab.press("New version")
        tab.fill({"Path": "/other"})
        tab.press("Deploy")
        assert tab.page.get_by_text("Changed: ").inner_text() == "Changed: inferenceUrl."
        tab.press("Cancel")


def specifications(function):
    """Return the GPU specifications of the version that gets all the calls, without their ids."""
    (serving,) = (it["versionId"] for it in summary(function)["versions"] if it["share"] == 100)
    path = f"/v2/nvcf/deployments/functions/{function.id}/versions/{serving}"
    specs = ok(function.plane.http.get(path))["deployment"]["deploymentSpecifications"]
    return [it | {"gpuSpecificationId": None} for it in specs]


def roll_out_on_two_specifications(function):
    gpu = {"gpu": "H100", "instanceType": "NCP.GPU.H100_1x", "minInstances": 0, "maxInstances": 3, "preferredOrder": 2}
    specs = [CPU | {"minInstances": 2, "maxInstances": 2, "maxRequestConcurrency": 7, "drainTimeout": "PT9S"}, gpu]
    request = {"functionId": function.id, "versionId": function.version_id, "deploymentSpecifications": specs}
    ok(function.plane.http.post("/v2/nvcf/rollouts", json=request), 202)
    until_rollout(function, "SUCCEEDED")
    return specifications(function)


def test_canary_is_promoted_with_its_full_minimum_after_its_share_changes(up, tab):
    function = up.plane.probe(name="cafe")
    before = roll_out_on_two_specifications(function)
    tab.press("cafe")
    new_version(tab, function, {"Environment": "COLOUR=red", "Canary percent": 20, "Promote after minutes": 30})
    tab.press("Change share")
    tab.fill({"Canary percent": 50})
    start(tab, function, "Save")
    assert until_rollout(function, "CANARY")["options"] == {"canary": 50, "auto": "PT30M", "replace": False}

    tab.press("New version")
    assert [tab.field(label).input_value() for label in ("Environment", "Min instances")] == ["", "2"]
    tab.press("Cancel")
    tab.press("Promote")
    tab.press("Promote")
    until_rollout(function, "SUCCEEDED")
    assert specifications(function) == before


def test_undeployed_function_comes_back_on_its_own_specifications(up, tab):
    function = up.plane.probe(name="kiosk")
    before = roll_out_on_two_specifications(function)
    tab.press("kiosk")

    def undeploy_and_press(label):
        tab.press("Undeploy")
        start(tab, function, "Undeploy")
        until_rollout(function, "SUCCEEDED")
        tab.expect_text("It is not deployed.")
        tab.press(label)
        return tab.field("Use the hardware, bounds and volumes of its last rollout")

    def deploy():
        tab.press("Deploy")
        start(tab, function)
        until_rollout(function, "SUCCEEDED")
        return specifications(function)

    for label in ("Deploy", "New version"):
        assert undeploy_and_press(label).is_checked()
        assert deploy() == before
    undeploy_and_press("Deploy").uncheck()
    tab.fill({"Calls at once": 3})
    assert [it["maxRequestConcurrency"] for it in deploy()] == [3]


def test_key_that_cannot_list_secrets_makes_no_version_without_them(up, tab):
    up.plane.probe(name="safe", secrets=[{"name": "file-only", "value": "kept"}]).deploy(minInstances=0)
    key = up.plane.key("list_functions", "register_function", "deploy_function")
    tab.press("Sign out")
    tab.fill({"Token or API key": key["value"]})
    tab.press("Sign in")
    tab.visit("Functions")
    tab.press("safe")
    tab.press("New version")
    tab.expect_text("needs the scope list_functions_details")
