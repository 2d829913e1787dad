"""The `rig` fixture, which gives a test dispatchers and workers on a bus.

The test can make that bus lose messages.
"""

import pytest

from tests.support.relay_rig import open_relay_rig


@pytest.fixture
async def rig(tmp_path):
    async with open_relay_rig(tmp_path) as rig:
        yield rig
