"""Tests of collecting the logs of pods."""

import pytest

from tests.support.containers.checks import check_function_log, check_log_flood, start_log_flood
from tests.support.containers.stand_in import job_image
from tests.support.kubernetes.charts import job, pod_template, publish_chart, until_nothing_is_left
from tests.support.kubernetes.rig import H100
from tests.support.logs import read_logs
from tests.support.tasks import Task, python_arguments

pytestmark = [pytest.mark.real, pytest.mark.timeout(900)]


def test_logs_outlive_pods_and_chart_containers(rig):
    with rig.host.entered():
        image = rig.registry.push(job_image(), "acme/job:1")
    pods = pod_template("train", image, args=python_arguments("print('no data'); sys.exit(4)"))
    pods["spec"]["initContainers"] = [{"name": "fetch", "image": image, "args": python_arguments("print('fetching')")}]
    chart = Task(rig.plane, {"helmChart": publish_chart(rig, job("train", pods)), "gpuSpecification": H100})
    flood = start_log_flood(rig, image, H100)
    check_function_log(rig, H100)
    check_log_flood(rig, flood, keeps_the_end=False)

    chart.error()
    until_nothing_is_left(rig)
    lines = [(entry["source"].partition("/")[2], entry["line"]) for entry in read_logs(rig.plane, chart)]
    assert lines == [("fetch", "fetching"), ("main", "no data")]
