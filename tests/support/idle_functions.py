"""Deploys many functions with no instances, and calls them all at once."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import httpx2 as httpx

FAKE_GPUS = ("--fake-gpus", "H100=512")
"""The option that gives a cluster room for the functions. A host runs only 64 instances that use no GPU."""
_ON_A_GPU = {"gpu": "H100", "instanceType": "NCP.GPU.H100_1x"}


def deploy_at_zero(functions, **specification):
    """Deploy the registered functions with no minimum of instances, and wait until all take calls."""
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda it: it.deploy(**_ON_A_GPU | specification | {"minInstances": 0}), functions))


def call_at_once(functions, path="/"):
    """Send one call to each function at the same moment, and return the responses' statuses once all have answered."""

    async def connect(function):
        return await asyncio.open_connection("127.0.0.1", httpx.URL(function.plane.url).port)

    async def call(function, reader, writer):
        writer.write(function.raw_request(path, "content-length: 0", "nvcf-poll-seconds: 120", "connection: close"))
        response = await reader.read()
        writer.close()
        await writer.wait_closed()
        return int(response.split(maxsplit=2)[1])

    async def call_all():
        connections = [await connect(function) for function in functions]
        return await asyncio.gather(*(call(it, *streams) for it, streams in zip(functions, connections, strict=True)))

    return asyncio.run(call_all())
