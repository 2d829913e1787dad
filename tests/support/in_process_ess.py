"""A stand-in for the `ess` client that calls the service in process."""

from fnplane_ess.secrets.service import SecretAddress

ENTITY = "accounts/team"


class InProcessEss:
    """A stand-in for the `ess` client that calls the service's code directly, for the account `team`."""

    def __init__(self, secrets):
        self.secrets = secrets

    def _at(self, path):
        return SecretAddress(ENTITY, path.removeprefix(f"{ENTITY}/"))

    async def read(self, path):
        return await self.secrets.read(self._at(path), None)

    async def write(self, path, data, *, if_version=None):
        await self.secrets.write(self._at(path), data, if_version)

    async def delete(self, path):
        await self.secrets.delete(self._at(path))

    async def paths(self, folder):
        return {f"{ENTITY}/{path}" for path in await self.secrets.list_children(SecretAddress(ENTITY, folder))}
