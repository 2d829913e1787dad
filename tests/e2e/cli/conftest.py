"""Fixtures for the tests of the `fnplane` command."""

from uuid import uuid4

import pytest

from tests.support.projects import Project


@pytest.fixture
def project(embedded, request):
    name = f"{request.node.name[5:25].replace('_', '-')}{uuid4().hex[:4]}"
    project = Project(embedded.plane, name, FNPLANE_DATA_DIR=str(embedded.data_dir))
    yield project
    with project.api as api:
        for function in (it for it in api.functions() if it.name == project.name):
            for version in function.versions:
                api.delete(version)
