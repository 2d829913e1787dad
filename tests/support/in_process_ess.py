"""A stand-in for the `ess` client that calls the service in process."""

from uuid import UUID

from fnplane_ess.secrets.service import SecretAddress

ENTITY = "accounts/team"


class InProcessEss:
    """A stand-in for the `ess` client that calls the service's code directly."""

    def __init__(self, secrets):
        self.secrets = secrets

    def _at(self, path):
        kind, id, rest = path.split("/", 2)
        return SecretAddress(f"{kind}/{id}", rest)

    async def read(self, path):
        return await self.secrets.read(self._at(path), None)

    async def history(self, path):
        versions = await self.secrets.list_versions(self._at(path))
        return [await self.secrets.read(self._at(path), UUID(id)) for id in reversed(versions)]

    async def write(self, path, data, *, if_version=None):
        await self.secrets.write(self._at(path), data, if_version)

    async def delete(self, path):
        await self.secrets.delete(self._at(path))

    async def paths(self, folder):
        """Return the paths in a folder of the account `team`."""
        return {f"{ENTITY}/{path}" for path in await self.secrets.list_children(SecretAddress(ENTITY, folder))}
