"""Tests that deployments and tasks have their Helm charts checked by the validation service, `reval`."""

import shutil

import pytest

from tests.support.plane import CONTAINER, refused
from tests.support.tasks import ON_CPU, TASKS

URL = "http://127.0.0.1:1/chart.tgz"


@pytest.mark.also_distributed
def test_deployments_and_tasks_return_the_chart_validation_error(plane):
    expected = (400, "must begin with https://") if shutil.which("helm") else (503, "need the program helm")
    function = plane.register(CONTAINER | {"containerImage": None, "helmChart": URL, "helmChartServiceName": "entry"})
    refused(function.try_deploy(), *expected)
    refused(plane.http.post(TASKS, json={"name": "job", "helmChart": URL, "gpuSpecification": ON_CPU}), *expected)
    refused(plane.anonymous.post("/v1/render", json={"helmChart": URL}), 401, "Send an API key or a token")
