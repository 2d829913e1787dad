"""The worker reads, on the host, a directory that a container can change at any moment."""

import os
from pathlib import Path

import pytest

from fnplane_relay.worker.outputs import OutputDirs, ProgressFile, open_output, output_files

PROGRESS = '{"progress": 1, "partialResponse": "private"}'


@pytest.fixture
def outputs(tmp_path):
    (tmp_path / "root").mkdir()
    return OutputDirs(tmp_path / "root")


def fill(directory):
    (directory / "folder").mkdir(parents=True)
    for name in ("folder/file", "progress"):
        (directory / name).write_text(PROGRESS)
    return directory


@pytest.mark.parametrize("swapped", ["", "folder", "folder/file"])
def test_nothing_is_read_or_removed_through_a_link_that_appears_after_the_listing(outputs, tmp_path, swapped):
    directory, outside = outputs.take("call", new=True), fill(tmp_path / "outside")
    fill(Path(directory))
    assert output_files(directory) == {"folder/file": len(PROGRESS)}
    Path(directory, swapped).rename(tmp_path / "aside")
    Path(directory, swapped).symlink_to(outside / swapped)

    with pytest.raises(OSError, match=r"Not a directory|symbolic links"):
        open_output(directory, "folder/file")
    assert output_files(directory) == {}
    assert (ProgressFile(directory).news() is None) == (swapped == "")
    outputs.give_back(directory, reusable=True)
    assert (outside / "folder/file").read_text() == PROGRESS
    assert not Path(outputs.take("next", new=False)).is_symlink()


def test_a_pipe_is_not_waited_on(outputs):
    directory = outputs.take("call", new=True)
    os.mkfifo(f"{directory}/progress")
    assert ProgressFile(directory).news() is None


def test_a_tree_of_any_depth_is_not_walked_to_its_end(outputs):
    directory = outputs.take("call", new=True)
    Path(directory, *"d" * 40).mkdir(parents=True)
    with pytest.raises(OSError, match="32 levels"):
        output_files(directory)
