"""A check of `fnplane task run` that is the same on every runtime of containers."""

import zipfile
from contextlib import chdir
from functools import partial
from pathlib import Path

from tests.support.cli_runner import run
from tests.support.waiting import until

_SCRIPT = """\
umask 077
trap 'echo final > saved/last.pt; exit 0' TERM
mkdir saved && echo model > saved/model.pt && echo more >> edited && mv renamed new-name && ln -s /etc/passwd link
echo Training
while true; do sleep 0.1; done
"""


def check_working_dir_is_stored(team, directory, *options, **variables):
    """Run a folder as a task with a team's key, cancel the task, and check that what it wrote can be downloaded.

    `options` are added to `task run`, and `variables` to the environment of each command.
    """
    variables |= {"FNPLANE_SERVER": team.plane.url, "FNPLANE_TOKEN": team.key["value"]}
    fnplane = partial(run, "task", env=variables)
    directory.mkdir()
    with chdir(directory):
        for name, content in {"train.sh": _SCRIPT, "edited": "first\n", "renamed": "same\n"}.items():
            Path(name).write_text(content)
        assert "Runtime: container" in fnplane("run", "train", "--detach", *options, "--", "sh", "train.sh").stderr
        until(lambda: "Training" in fnplane("logs", "train").stdout, within=300)
        assert "Downloading" in fnplane("status", "train").stdout
        fnplane("cancel", "train")
        fnplane("download", "train")
        with zipfile.ZipFile(*Path().glob("train-*-working-dir.zip")) as archive:
            assert {name: archive.read(name) for name in archive.namelist()} == {
                "saved/model.pt": b"model\n",
                "saved/last.pt": b"final\n",
                "edited": b"first\nmore\n",
                "new-name": b"same\n",
            }
        fnplane("delete", "train", "--yes")
