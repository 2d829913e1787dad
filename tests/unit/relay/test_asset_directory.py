"""Tests that the worker writes a call's input files (assets) safely.

The function's container can change the worker's directories at any moment, for example by planting a symbolic link. The
worker must not write or remove anything through such a link, and must leave no assets behind.
"""

import asyncio
from uuid import uuid4

import pytest

from fnplane_relay.dispatcher import AssetCall, AssetSource
from fnplane_relay.protocol.frames import CallMode, RequestStart
from fnplane_relay.protocol.link import CallAborted
from tests.support.live_files import matching
from tests.support.relay_rig import VERSION_ID, response_size
from tests.support.servers import free_port
from tests.support.waiting import eventually


@pytest.fixture
def root(rig):
    rig.directory /= "response"
    rig.directory.mkdir()
    return rig.directory.with_name("inputAssets")


async def content():
    yield b"content"


async def call_with_asset(dispatcher, read=content):
    request = RequestStart("", 0, b"", True, str(uuid4()), "GET", b"/1/", [], CallMode.STREAM, 60, 60)
    call = AssetCall(request, "a", [AssetSource(uuid4(), len(b"content"), read)], priority=0)
    dispatcher.submit(str(VERSION_ID), call)
    await call.send_assets()
    return await response_size(call)


async def test_nothing_is_written_or_removed_through_a_link(rig, root, tmp_path):
    (outside := tmp_path / "outside" / "kept").mkdir(parents=True)
    root.symlink_to(outside.parent)
    await rig.worker()
    with pytest.raises(CallAborted, match="assets cannot be stored"):
        await call_with_asset(await rig.dispatcher())
    assert (list(outside.parent.iterdir()), rig.began) == ([outside], [])


async def test_neither_a_killed_worker_nor_a_cancelled_call_leaves_assets(rig, root):
    async def stalls():
        yield b"con"
        await asyncio.Future()

    (root / "earlier").mkdir(parents=True)
    await rig.worker()
    dispatcher = await rig.dispatcher()
    calling = asyncio.create_task(call_with_asset(dispatcher, stalls))
    (file,) = await eventually(lambda: matching(root, "*/*"))
    dispatcher.find(file.parent.name).close()
    calling.cancel()
    await eventually(lambda: not list(root.iterdir()))


async def test_call_with_assets_is_retried_elsewhere_if_its_function_refuses_the_connection(rig, root):
    await rig.worker(port=free_port())
    calling = asyncio.create_task(call_with_asset(dispatcher := await rig.dispatcher()))
    await eventually(
        lambda: any(call.failed_connects for it in dispatcher.pools.values() for call in it.calls.values())
    )
    await rig.worker()
    assert await calling == 1
