"""The fixture that gives each test dispatchers and workers on a lossy bus."""

import pytest

from tests.support.relay_rig import open_relay_rig


@pytest.fixture
async def rig(tmp_path):
    async with open_relay_rig(tmp_path) as rig:
        yield rig
