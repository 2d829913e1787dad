"""Tests that the worker safely reads an output directory which a container can change at any moment."""

import os
from pathlib import Path
from uuid import uuid4

import pytest

from fnplane_relay.worker.outputs import OutputDirs, ProgressFile, open_output, output_files
from tests.support.waiting import until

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
    directory, outside = outputs.create("call"), fill(tmp_path / "outside")
    fill(Path(directory))
    assert output_files(directory) == {"folder/file": len(PROGRESS)}
    Path(directory, swapped).rename(tmp_path / "aside")
    Path(directory, swapped).symlink_to(outside / swapped)

    with pytest.raises(OSError, match=r"Not a directory|symbolic links"):
        open_output(directory, "folder/file")
    assert output_files(directory) == {}
    assert (ProgressFile(directory).read_update() is None) == (swapped == "")
    outputs.remove(directory)
    assert (outside / "folder/file").read_text() == PROGRESS
    assert not Path(outputs.create("next")).is_symlink()


def test_named_pipe_does_not_block_the_reader(outputs):
    directory = outputs.create("call")
    os.mkfifo(f"{directory}/progress")
    assert ProgressFile(directory).read_update() is None


def test_directory_depth_is_limited(outputs):
    directory = outputs.create("call")
    Path(directory, *"d" * 40).mkdir(parents=True)
    with pytest.raises(OSError, match="32 levels"):
        output_files(directory)


def test_a_sweep_removes_only_the_directories_of_calls_that_have_ended(outputs):
    running, ended = Path(outputs.create(str(uuid4()))), Path(outputs.create(str(uuid4())))
    outputs.remove(str(ended))
    fill(ended)
    cache = fill(ended.with_name("cache"))
    outputs.sweep()
    until(lambda: set(ended.parent.iterdir()) == {running, cache})
