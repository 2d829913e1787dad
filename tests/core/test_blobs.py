"""Tests of blob storage: expiry, and writes that do not finish."""

import asyncio

import pytest

from fnplane_core.blobs import Blobs, Shelf
from fnplane_core.errors import NotFound


async def test_a_blob_lasts_as_long_as_its_link(tmp_path):
    async def chunks():
        yield b"some"
        yield b"thing"

    blobs = Blobs(str(tmp_path), "results")
    lasting, expired = await blobs.write(chunks(), seconds=600), await blobs.write(chunks(), seconds=0)
    with pytest.raises(NotFound):
        await blobs.size(expired)
    await blobs.sweep()
    (file,) = (tmp_path / "results").iterdir()
    assert lasting not in file.name
    assert b"".join([chunk async for chunk in blobs.read(lasting)]) == b"something"


@pytest.mark.parametrize("scheme", ["file", "memory"])
async def test_an_unfinished_blob_is_not_found_and_its_failure_does_not_spoil_its_retry(tmp_path, scheme):
    shelf = Shelf(f"{scheme}://{tmp_path}", "tasks")
    stalled, cut = asyncio.Event(), asyncio.Event()

    async def first_try():
        yield bytes(100_000)
        stalled.set()
        await cut.wait()
        raise ConnectionResetError

    async def retry():
        yield b"whole"

    writing = asyncio.create_task(shelf.write("weights", first_try()))
    await stalled.wait()
    with pytest.raises(NotFound):
        await shelf.size("weights")
    await shelf.write("weights", retry())
    cut.set()
    with pytest.raises(ConnectionResetError):
        await writing
    assert await shelf.names() == ["weights"]
    assert [chunk async for chunk in shelf.read("weights")] == [b"whole"]
