"""Tests of collecting the logs of pods."""

import pytest

from tests.containers.logs import check_a_functions_log, check_the_flood, start_a_flood
from tests.containers.stand_in import job_image
from tests.e2e.logs import read
from tests.e2e.tasks import Task, python
from tests.kubernetes.charts import job, publish, template, until_nothing_is_left
from tests.kubernetes.rig import H100

pytestmark = [pytest.mark.real, pytest.mark.timeout(900)]


def test_the_logs_of_pods_and_of_a_charts_containers_outlast_them(rig):
    with rig.host.entered():
        image = rig.registry.push(job_image(), "acme/job:1")
    pods = template("train", image, args=python("print('no data'); sys.exit(4)"))
    pods["spec"]["initContainers"] = [{"name": "fetch", "image": image, "args": python("print('fetching')")}]
    chart = Task(rig.plane, {"helmChart": publish(rig, job("train", pods)), "gpuSpecification": H100})
    flood = start_a_flood(rig, image, H100)
    check_a_functions_log(rig, H100)
    check_the_flood(rig, flood, keeps_the_end=False)

    chart.error()
    until_nothing_is_left(rig)
    said = [(entry["source"].partition("/")[2], entry["line"]) for entry in read(rig.plane, chart)]
    assert said == [("fetch", "fetching"), ("main", "no data")]
