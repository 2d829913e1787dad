"""Tests of a folder that runs as a task on Kubernetes."""

import pytest

from tests.support.cli_runner import home  # noqa: F401
from tests.support.containers.python_image import python_image
from tests.support.folder_tasks import check_working_dir_is_stored

pytestmark = [pytest.mark.real, pytest.mark.timeout(900)]


def test_a_team_runs_a_folder_and_gets_what_the_task_wrote(rig, tmp_path):
    team = rig.new_team()
    options = ["--gpu", "H100", "--base-image", rig.push_image(python_image(user="999"), "library/python:for-tasks")]
    check_working_dir_is_stored(team, tmp_path / "project", *options, FNPLANE_CA_FILE=str(rig.up.certificates.ca_file))
