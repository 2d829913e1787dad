"""Tests that deployments and tasks have their Helm charts checked by the validation service, `reval`."""

import shutil

from tests.e2e.plane import CONTAINER, refused
from tests.e2e.tasks import ON_CPU, TASKS

URL = "http://127.0.0.1:1/chart.tgz"


def test_deployments_and_tasks_pass_on_what_reval_says(plane):
    answer = (400, "must begin with https://") if shutil.which("helm") else (503, "need the program helm")
    function = plane.register(CONTAINER | {"containerImage": None, "helmChart": URL, "helmChartServiceName": "entry"})
    refused(function.try_deploy(), *answer)
    refused(plane.http.post(TASKS, json={"name": "job", "helmChart": URL, "gpuSpecification": ON_CPU}), *answer)
    refused(plane.anonymous.post("/v1/render", json={"helmChart": URL}), 401)
