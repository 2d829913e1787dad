"""Tests of blob storage: expiry, and writes that do not finish."""

import asyncio

import pytest

from fnplane_contracts.errors import NotFound
from fnplane_core.blobs.storage import BlobStore, ExpiringBlobStore


async def test_blob_expires_with_its_link(tmp_path):
    async def chunks():
        yield b"some"
        yield b"thing"

    blobs = ExpiringBlobStore(str(tmp_path), "results")
    unexpired, expired = await blobs.write(chunks(), seconds=600), await blobs.write(chunks(), seconds=0)
    with pytest.raises(NotFound):
        await blobs.size(expired)
    await blobs.sweep()
    (file,) = (tmp_path / "results").iterdir()
    assert unexpired not in file.name
    assert b"".join([chunk async for chunk in blobs.read(unexpired)]) == b"something"


@pytest.mark.parametrize("scheme", ["file", "memory"])
async def test_an_unfinished_blob_is_not_found_and_its_failure_does_not_spoil_its_retry(tmp_path, scheme):
    blob_store = BlobStore(f"{scheme}://{tmp_path}", "tasks")
    stalled, disconnected = asyncio.Event(), asyncio.Event()

    async def first_try():
        yield bytes(100_000)
        stalled.set()
        await disconnected.wait()
        raise ConnectionResetError

    async def retry():
        yield b"whole"

    writing = asyncio.create_task(blob_store.write("weights", first_try()))
    await stalled.wait()
    with pytest.raises(NotFound):
        await blob_store.size("weights")
    await blob_store.write("weights", retry())
    disconnected.set()
    with pytest.raises(ConnectionResetError):
        await writing
    assert await blob_store.names() == ["weights"]
    assert [chunk async for chunk in blob_store.read("weights")] == [b"whole"]


@pytest.mark.parametrize("scheme", ["file", "memory"])
async def test_a_blob_that_is_removed_before_it_is_read_is_not_found(tmp_path, scheme):
    async def chunks():
        yield b"whole"

    blob_store = BlobStore(f"{scheme}://{tmp_path}", "tasks")
    await blob_store.write("weights", chunks())
    assert await blob_store.size("weights") == 5
    content = blob_store.read("weights")
    await blob_store.remove("weights")
    with pytest.raises(NotFound):
        await anext(content)
