"""Builds the specifications and statuses of workloads (groups of identical instances) for unit tests."""

from datetime import UTC, datetime, timedelta
from uuid import uuid4

from fnplane_contracts.fleet import InstanceView, WorkloadSpec, WorkloadView
from fnplane_contracts.launches import FunctionLaunch, HealthCheck, TaskLaunch, TaskOptions
from fnplane_contracts.workloads import InstanceState, Placement

NOW = datetime(2099, 3, 1, tzinfo=UTC)  # This is far in the future, because the store expires rows by the real clock.


def workload_spec(minimum=1, maximum=None, concurrency=1, instance_type="NCP.GPU.H100_1x", **fields):
    launch = FunctionLaunch(
        account="team",
        function_id=uuid4(),
        id=uuid4(),
        name="f",
        image="process:///srv",
        args="serve",
        port=8000,
        health=HealthCheck(uri="/", port=8000, timeout=timedelta(seconds=1), expected_status=200),
        max_concurrency=concurrency,
        startup_timeout=timedelta(hours=1),
        drain_timeout=timedelta(minutes=2),
    )
    return WorkloadSpec(
        deployment_id=uuid4(),
        generation=1,
        launch=launch,
        placement=Placement(gpu="H100", instance_type=instance_type),
        min_instances=minimum,
        max_instances=maximum or max(1, minimum),
        **fields,
    )


def task_launch(**fields):
    defaults = {"account": "team", "id": uuid4(), "name": "t", "image": "i", "drain_timeout": timedelta(minutes=2)}
    return TaskLaunch(**defaults | fields, options=TaskOptions())


def workload_view(spec, wanted=None, running=0, starting=0, **fields):
    states = [InstanceState.RUNNING] * running + [InstanceState.STARTING] * starting
    instances = [
        InstanceView(id="i", state=s, backend="b", location="l", created_at=NOW, updated_at=NOW) for s in states
    ]
    wanted = spec.min_instances if wanted is None else wanted
    return WorkloadView(id=uuid4(), spec=spec, wanted=wanted, instances=instances, **fields)
