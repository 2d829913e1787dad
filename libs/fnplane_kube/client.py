"""A client of the Kubernetes API server that raises fnplane's domain errors.

Objects are written as plain manifests, and read as models that hold only the fields that fnplane uses.
"""

import json
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from typing import Any, TypeVar
from urllib.parse import quote

import httpx2 as httpx
from lightkube import ApiError, AsyncClient, ConfigError, KubeConfig
from lightkube.config import client_adapter
from lightkube.core.resource_registry import resource_registry
from lightkube.types import PatchType

from fnplane_contracts.errors import Conflict, DomainError, Invalid, Misconfigured, NotFound, Unavailable
from fnplane_core.net.uvloop_resets import report_early_resets
from fnplane_kube.objects import Object

O = TypeVar("O", bound=Object)  # noqa: E741

Manifest = dict[str, Any]
ALL_NAMESPACES = "*"

_STREAM_IDLE_SECONDS = 600
_ERROR_BY_STATUS: dict[int, type[DomainError]] = {
    400: Invalid,
    403: Invalid,
    404: NotFound,
    409: Conflict,
    422: Invalid,
}


@asynccontextmanager
async def connect(field_manager: str) -> AsyncIterator["KubernetesClient"]:
    """Connect as the pod's service account or, outside a pod, with the current context of `KUBECONFIG`."""
    try:
        config = KubeConfig.from_env().get()
    except ConfigError as error:
        raise Misconfigured(f"This is not a pod, and there is no usable kube config: {error}") from error
    if config is None:
        raise Misconfigured("This is not a pod, and the kube config has no current context.")
    report_early_resets()
    client = AsyncClient(config, field_manager=field_manager, trust_env=False)
    try:
        new_http = partial(client_adapter.AsyncClient, config, client_adapter.ConnectionParams(trust_env=False))
        async with new_http() as http:
            yield KubernetesClient(client, http, new_http)
    finally:
        await client.close()


class KubernetesClient:
    """Reads, writes and watches objects on a Kubernetes API server."""

    def __init__(self, client: AsyncClient, http: httpx.AsyncClient, new_http: Callable[[], httpx.AsyncClient]) -> None:
        self.requests: Counter[str] = Counter()
        """The number of requests made, by outcome: `success` or `failure`. Status 404 counts as a success."""
        self._client: Any = client  # Untyped, as lightkube's overloads need statically known classes.
        self._http = http
        self._new_http = new_http
        self._plurals: dict[tuple[str, str], str] = {}

    async def get(self, kind: type[O], name: str, namespace: str | None = None) -> O | None:
        with suppress(NotFound), self._translating_errors():
            return kind.model_validate((await self._client.get(_resource(kind), name, namespace=namespace)).to_dict())
        return None

    async def find(self, kind: type[O], **selection: Any) -> tuple[list[O], str]:
        """List the Kubernetes objects of one kind, selected by `namespace`, `labels` and `fields`.

        Return the objects and the list's resource version. A watch that starts at that version reports every later
        change.
        """
        with self._translating_errors():
            listed = self._client.list(_resource(kind), chunk_size=500, **selection)
            return [kind.model_validate(item.to_dict()) async for item in listed], listed.resourceVersion

    async def watch(self, kind: type[O], since: str, **selection: Any) -> AsyncIterator[tuple[O, bool]]:
        """Yield each object that changes after resource version `since`, and whether it was deleted."""
        with self._translating_errors():
            async for change, item in self._client.watch(_resource(kind), resource_version=since, **selection):
                yield kind.model_validate(item.to_dict()), change == "DELETED"

    async def apply(self, manifest: Manifest) -> Manifest:
        """Create or update an object with a forced server-side apply. Safe to repeat."""
        resource, meta = resource_registry.load(manifest["apiVersion"], manifest["kind"]), manifest["metadata"]
        with self._translating_errors():
            applied: Manifest = (
                await self._client.patch(
                    resource,
                    meta["name"],
                    manifest,
                    namespace=meta.get("namespace"),
                    patch_type=PatchType.APPLY,
                    force=True,
                )
            ).to_dict()
        return applied

    async def create_any(self, manifest: Manifest) -> None:
        """Create an object of any namespaced kind from a user's manifest, unless the object already exists.

        Use this method, and not `apply`, for objects from a user's Helm chart. Like Helm, it tolerates unknown fields
        in the manifest, whereas `apply` rejects them.
        """
        try:
            await self._send("POST", await self._collection_path(manifest), json=manifest)
        except Conflict as error:
            if "already exists" not in str(error):
                raise Unavailable(str(error)) from error

    async def get_any(self, manifest: Manifest) -> Manifest | None:
        """Return the current state of the object that a manifest names, or None if it does not exist."""
        with suppress(NotFound):
            path = f"{await self._collection_path(manifest)}/{quote(manifest['metadata']['name'], safe='')}"
            current: Manifest = json.loads(await self.read(path))
            return current
        return None

    async def api_versions(self) -> list[str]:
        """Return every API version that the cluster serves, such as `v1` and `apps/v1`."""
        groups = json.loads(await self.read("/apis"))["groups"]
        return ["v1", *(version["groupVersion"] for group in groups for version in group["versions"])]

    async def patch(self, target: Object, changes: Mapping[str, Any]) -> None:
        """Change an object with a JSON merge patch."""
        await self._patch(_resource(type(target)), target, changes, PatchType.MERGE)

    async def set_status(self, target: Object, status: Mapping[str, Any]) -> None:
        """Replace an object's whole status."""
        operations = [{"op": "add", "path": "/status", "value": status}]
        await self._patch(_resource(type(target)).Status, target, operations, PatchType.JSON)

    async def delete(self, kind: type[Object], name: str, namespace: str | None, *, grace: int | None = None) -> None:
        """Delete an object. A missing object is not an error."""
        with suppress(NotFound), self._translating_errors():
            await self._client.delete(_resource(kind), name, namespace=namespace, grace_period=grace)

    async def read(self, path: str, **query: str | int) -> str:
        """GET a path on the API server, and return the response's text.

        Use it for what is not a Kubernetes object, such as a pod's log, the server's version or its public keys.
        """
        return await self._send("GET", path, params=query)

    async def stream(self, path: str, **query: str) -> AsyncGenerator[bytes, None]:
        """Stream the response of an API path.

        Each stream has its own connection, so that many streams or slow readers cannot block other requests.
        """
        with self._translating_errors():
            async with (
                self._new_http() as http,
                http.stream("GET", path, params=query, timeout=_STREAM_IDLE_SECONDS) as response,
            ):
                if response.is_error:
                    await response.aread()
                    raise ApiError(request=response.request, response=response)
                async for chunk in response.aiter_bytes():
                    yield chunk

    async def _send(self, method: str, path: str, **request: Any) -> str:
        with self._translating_errors():
            response = await self._http.request(method, path, **request)
            if response.is_error:
                raise ApiError(request=response.request, response=response)
        return response.text

    async def _collection_path(self, manifest: Manifest) -> str:
        """Return the API path of a manifest's collection, looking up the kind's plural name on first use."""
        version, kind, meta = manifest["apiVersion"], manifest["kind"], manifest["metadata"]
        root = f"/apis/{version}" if "/" in version else f"/api/{version}"
        if (version, kind) not in self._plurals:
            with suppress(NotFound):
                for resource in json.loads(await self.read(root))["resources"]:
                    if resource["namespaced"] and "/" not in resource["name"]:
                        self._plurals[version, resource["kind"]] = resource["name"]
        if (version, kind) not in self._plurals:
            raise NotFound(f"The cluster has no kind {kind} of {version} that lives in a namespace.")
        return f"{root}/namespaces/{meta['namespace']}/{self._plurals[version, kind]}"

    async def _patch(self, resource: Any, target: Object, patch: object, kind: PatchType) -> None:
        meta = target.metadata
        with self._translating_errors():
            await self._client.patch(resource, meta.name, patch, namespace=meta.namespace, patch_type=kind)

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        """Convert an HTTP error from the Kubernetes request in the `with` block to one of fnplane's errors.

        Also add the request to the success or failure count in `self.requests`.
        """
        try:
            yield
        except httpx.HTTPError as error:
            status = error.response.status_code if isinstance(error, httpx.HTTPStatusError) and error.response else 0
            self.requests["success" if status == 404 else "failure"] += 1
            raise _ERROR_BY_STATUS.get(status, Unavailable)(
                f"Kubernetes: {str(error) or type(error).__name__}"
            ) from error
        self.requests["success"] += 1


def _resource(kind: type[Object]) -> Any:
    return resource_registry.load(kind.api_version, kind.__name__)
