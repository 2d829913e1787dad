"""Tests that the worker safely reads an output directory which a container can change at any moment."""

import os
import shutil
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


def after_a_burst(outputs):
    for _ in range(200):
        outputs.remove(outputs.create(str(uuid4())))
    return Path(outputs.create(str(uuid4())))


@pytest.mark.skipif(shutil.disk_usage("/dev/shm").free < 2 * 1024**3, reason="/dev/shm is too small to be used")
def test_a_process_gets_directories_in_memory_until_it_leaves_a_file(tmp_path):
    outputs = OutputDirs(tmp_path, str(uuid4()))
    in_memory = until(lambda: (it := after_a_burst(outputs)).is_relative_to("/dev/shm") and it)
    assert in_memory.parent.stat().st_mode & 0o777 == 0o700

    (in_memory / "image").touch()
    outputs.remove(str(in_memory))
    assert after_a_burst(outputs).parent == tmp_path
    outputs.close()
    until(lambda: not in_memory.parent.exists())


def test_a_link_planted_in_shared_memory_is_neither_used_nor_followed(tmp_path):
    link, bait = Path(f"/dev/shm/fnplane-{(name := uuid4())}"), fill(tmp_path / "bait" / str(uuid4()))
    link.symlink_to(bait.parent)
    try:
        outputs = OutputDirs(tmp_path, str(name))
        for _ in range(101):
            outputs.remove(directory := outputs.create(str(uuid4())))
        outputs.sweep()
        outputs.close()
        assert Path(directory).parent == tmp_path
        assert (bait / "progress").exists()
    finally:
        link.unlink()
