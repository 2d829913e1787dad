"""Checks that every deployment setting gets from `fnplane.yaml` and the API to the workload that `icms` runs.

Each setting is declared in one place. The tests iterate over those declarations, so they cover a new setting without
being changed.
"""

from datetime import timedelta
from uuid import uuid4

import pytest

from fnplane.deploy.description import FunctionDescription
from fnplane_api.deployments.schemas import DeploymentResponse
from fnplane_api.deployments.workloads import workload_spec
from fnplane_api.rollouts.goal import goal_for_deploy
from fnplane_api.rollouts.state import FunctionState, VersionState, canonical_specs, differing_spec_fields
from fnplane_api.versions.deployment import Deployment
from fnplane_api.versions.store import FunctionVersion
from fnplane_contracts.api.deployments import GpuSpec, GpuSpecPatch, NewGpuSpec, with_spec_changes
from fnplane_contracts.api.function_requests import NewFunction
from fnplane_contracts.fleet import WorkloadSpec
from fnplane_contracts.launches import InstanceSettings
from fnplane_contracts.routing import FunctionStatus
from fnplane_contracts.workloads import ScalingSettings
from tests.support.builders import NOW

SETTINGS = ScalingSettings.model_fields | InstanceSettings.model_fields
SAMPLES = {int: (7, 7), timedelta: ("PT7M", timedelta(minutes=7))}
"""A sample value for each type of setting, both as JSON and as the parsed Python value.

No sample equals a default, so a test notices when a setting is dropped.
"""

DEFINITION = NewFunction(name="f", inference_url="/", container_image="i").to_definition()
REQUEST = {"gpu": "CPU", "instanceType": "NCP.CPU_1x", "minInstances": 1, "maxInstances": 9}
each_setting = pytest.mark.parametrize(
    ("name", "key", "given", "expected"),
    [pytest.param(name, field.alias, *SAMPLES[field.annotation], id=name) for name, field in SETTINGS.items()],
)


def admitted(request):
    return GpuSpec.from_request(NewGpuSpec.model_validate(request), gpu_specification_id=uuid4())


def stored_version(spec):
    deployment = Deployment(id=uuid4(), specs=[spec], created_at=NOW, updated_at=NOW)
    stored = Deployment.model_validate_json(deployment.model_dump_json(exclude_none=True))
    ids = {"function_id": uuid4(), "id": uuid4()}
    return FunctionVersion(account="team", **ids, created_at=NOW, definition=DEFINITION, deployment=stored)


def described_specs(fields):
    description = FunctionDescription.model_validate({"name": "f", "image": "i", "maxInstances": 9} | fields)
    return canonical_specs([NewGpuSpec.model_validate(description.to_api_specification("CPU", "NCP.CPU_1x"))])


@each_setting
def test_a_requested_setting_is_stored_shown_and_sent_to_its_workload(name, key, given, expected):
    version = stored_version(admitted(REQUEST | {key: given}))
    view = DeploymentResponse.of(version).model_dump(mode="json")
    assert view["deployment"]["deploymentSpecifications"][0][key] == given
    sent = workload_spec(version, version.deployment, version.deployment.specs[0], 0).model_dump_json()
    workload = WorkloadSpec.model_validate_json(sent)
    assert getattr(workload if name in ScalingSettings.model_fields else workload.launch, name) == expected


@each_setting
def test_a_patch_changes_only_its_setting(name, key, given, expected):
    spec, changes = admitted(REQUEST), GpuSpecPatch.model_validate({key: given, "unknown": 1}).changes()
    assert changes == {name: expected}
    (patched,) = with_spec_changes([spec], {spec.gpu_specification_id: changes})
    assert getattr(patched, name) == expected != getattr(spec, name)


@each_setting
def test_deploy_notices_a_changed_setting_and_keeps_the_version(name, key, given, expected):
    live = VersionState(uuid4(), status=FunctionStatus.ACTIVE, specs=described_specs({}))
    function = FunctionState(uuid4(), {live.id: live})
    goal = goal_for_deploy(function, [live.id], live.settings, described_specs({key: given}))
    assert (goal.version, getattr(goal.specs[0], name)) == (live, expected)
    assert differing_spec_fields(live.specs, goal.specs) == [key]


@pytest.mark.parametrize("change", [{"minInstances": -1}, {"maxInstances": True}, {"drainTimeout": "PT0.5S"}])
def test_a_patch_has_the_rules_of_a_request(change):
    for model, fields in ((NewGpuSpec, REQUEST | change), (GpuSpecPatch, change)):
        with pytest.raises(ValueError, match=next(iter(change))):
            model.model_validate(fields)
