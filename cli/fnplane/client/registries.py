"""The client's methods for an account's registry credentials."""

from base64 import b64encode
from collections.abc import Iterable
from datetime import datetime
from typing import Any

from msgspec import field

from fnplane.client.errors import Forbidden
from fnplane.client.models import ResponseModel
from fnplane.client.session import ApiSession, path_segment


class RegistryCredential(ResponseModel, frozen=True, kw_only=True):
    """A credential with which clusters pull from a registry. Its password cannot be read back."""

    id: str = field(name="registryCredentialId")
    name: str = field(name="registryCredentialName")
    host: str = field(name="registryHostname")
    artifact_types: list[str]
    """What the credential is used to pull: any of `CONTAINER`, `HELM`, `MODEL` and `RESOURCE`."""
    updated_at: datetime = field(name="lastUpdatedAt")


class RegistryMethods:
    """The methods that manage an account's registry credentials. An API key may not use them."""

    _session: ApiSession

    async def registry_credentials(self) -> list[RegistryCredential]:
        """List the account's registry credentials."""
        return [RegistryCredential.of(item) for item in (await self._registry_request("GET"))["registryCredentials"]]

    async def save_registry_credential(
        self,
        host: str,
        username: str,
        password: str,
        *,
        name: str,
        artifact_types: Iterable[str] = ("CONTAINER",),
        replacing: RegistryCredential | None = None,
    ) -> RegistryCredential:
        """Save a credential for the registry at `host`. The registry is not contacted to check it.

        `name` must be unique for the registry. With `replacing`, that credential gets the new name, user and password
        in one step, and keeps its artifact types as well.
        """
        secret = {"name": name, "value": b64encode(f"{username}:{password}".encode()).decode()}
        if replacing:
            changes = {"secret": secret, "artifactTypeEnums": list(artifact_types)}
            response = await self._registry_request("PATCH", replacing, json=changes)
        else:
            body = {"registryHostname": host, "secret": secret, "artifactTypes": list(artifact_types)}
            response = await self._registry_request("POST", json=body)
        return RegistryCredential.of(response["registryCredential"])

    async def delete_registry_credential(self, credential: RegistryCredential) -> None:
        """Delete a registry credential. Raises `Invalid` if a function uses its registry and has no other."""
        await self._registry_request("DELETE", credential)

    async def _registry_request(self, method: str, credential: RegistryCredential | None = None, **options: Any) -> Any:
        path = f"{self._session.account_root('/v2/nvcf')}/registry-credentials"
        try:
            return await self._session.request_json(
                method, f"{path}/{path_segment(credential.id)}" if credential else path, **options
            )
        except Forbidden as error:
            raise Forbidden(
                f"{error} No API key can manage registry credentials. Use a token with that scope, such as an admin's "
                "with `--account`.",
                status=error.status,
            ) from None
