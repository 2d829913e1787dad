"""Fixtures for the tests of the `fnplane` command."""

import pytest

from tests.support.projects import Project


@pytest.fixture
def project(embedded, request):
    project = Project(
        embedded.plane, request.node.name[5:30].replace("_", "-").strip("-"), FNPLANE_DATA_DIR=str(embedded.data_dir)
    )
    yield project
    with project.api as api:
        for function in (it for it in api.functions() if it.name == project.name):
            for version in function.versions:
                api.delete(version)
