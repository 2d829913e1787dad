"""The fixture that gives each test dispatchers and workers on a lossy bus."""

import pytest

from tests.relay.rig import open_rig


@pytest.fixture
async def rig(tmp_path):
    async with open_rig(tmp_path) as rig:
        yield rig
