"""The client's methods for the secrets of functions, versions and tasks."""

from collections.abc import Mapping
from typing import Any

from fnplane.client.functions import FunctionMethods, version_path
from fnplane.client.models import Function, Secret, Task, Version
from fnplane.client.session import path_segment


class SecretMethods(FunctionMethods):
    """The client's methods for secrets."""

    async def secrets(self, function: Function | str) -> list[Secret]:
        """List a function's secrets, without their values."""
        return [
            Secret.of(it) for it in (await self._nvcf_request("GET", await self._secrets_path(function)))["secrets"]
        ]

    async def secret_names(self, function: Function | str) -> list[str]:
        """List the names of a function's secrets. A deploy needs no value for these."""
        return [secret.name for secret in await self.secrets(function)]

    async def set_secrets(self, of: Function | str | Version | Task, secrets: Mapping[str, Any]) -> None:
        """Add or replace secrets of a function, of one of its versions or of a task, by name. Others are kept.

        A function's instances are replaced one at a time if a secret is an environment variable, or is their first.
        Otherwise the secrets file changes without a restart. A task must not have ended, and must have been created
        with at least one secret. Only its file changes.
        """
        body = {"secrets": [{"name": name, "value": value} for name, value in secrets.items()]}
        if isinstance(of, Task):
            path = f"{self._session.account_root('/v1/nvct')}/secrets/tasks/{path_segment(of.id)}"
            await self._session.request_json("PUT", path, json=body)
        else:
            path = f"secrets/{version_path(of)}" if isinstance(of, Version) else await self._secrets_path(of)
            await self._nvcf_request("PUT", path, json=body)

    async def unset_secret(self, function: Function | str, name: str) -> None:
        """Remove a secret from a function. Raises `Invalid` while a deployed version needs it."""
        await self._nvcf_request("DELETE", f"{await self._secrets_path(function)}/names/{path_segment(name)}")

    async def _secrets_path(self, function: Function | str) -> str:
        return f"secrets/functions/{path_segment(await self._function_id(function))}"
