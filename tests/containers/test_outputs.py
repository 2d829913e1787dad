"""Tests that the worker safely reads an output directory which a container can change at any moment."""

import os
from pathlib import Path
from uuid import uuid4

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
    directory, outside = outputs.make("call"), fill(tmp_path / "outside")
    fill(Path(directory))
    assert output_files(directory) == {"folder/file": len(PROGRESS)}
    Path(directory, swapped).rename(tmp_path / "aside")
    Path(directory, swapped).symlink_to(outside / swapped)

    with pytest.raises(OSError, match=r"Not a directory|symbolic links"):
        open_output(directory, "folder/file")
    assert output_files(directory) == {}
    assert (ProgressFile(directory).news() is None) == (swapped == "")
    outputs.remove(directory)
    assert (outside / "folder/file").read_text() == PROGRESS
    assert not Path(outputs.make("next")).is_symlink()


def test_a_pipe_is_not_waited_on(outputs):
    directory = outputs.make("call")
    os.mkfifo(f"{directory}/progress")
    assert ProgressFile(directory).news() is None


def test_a_tree_of_any_depth_is_not_walked_to_its_end(outputs):
    directory = outputs.make("call")
    Path(directory, *"d" * 40).mkdir(parents=True)
    with pytest.raises(OSError, match="32 levels"):
        output_files(directory)


def test_a_sweep_removes_only_the_directories_of_calls_that_have_ended(outputs):
    running, ended = Path(outputs.make(str(uuid4()))), Path(outputs.make(str(uuid4())))
    outputs.remove(str(ended))
    fill(ended)
    cache = fill(ended.with_name("cache"))
    outputs.sweep()
    assert set(ended.parent.iterdir()) == {running, cache}
