"""Tests of a folder that runs as a task on the `docker` runtime."""

import pytest

from tests.support.cli_runner import home  # noqa: F401
from tests.support.containers.engine import DockerEngine
from tests.support.containers.python_image import python_image
from tests.support.folder_tasks import check_working_dir_is_stored
from tests.support.teams import Team

pytestmark = pytest.mark.real

TASK_SCOPES = ("launch_task", "list_tasks", "task_details", "list_events", "list_results", "cancel_task", "delete_task")


@pytest.mark.parametrize("shared_rig", [DockerEngine], ids=["docker"], indirect=True)
def test_a_key_for_tasks_runs_a_folder_and_gets_what_the_task_wrote(rig, tmp_path):
    image = rig.public.push(python_image(user="999"), "library/python:for-tasks")
    check_working_dir_is_stored(Team(rig.plane, scopes=TASK_SCOPES), tmp_path / "project", "--base-image", image)
