"""HTTP routes that upload, read, list and prune bundles, and that choose where a bundle runs."""

from collections.abc import AsyncIterator
from typing import Annotated, Any
from uuid import UUID

from fastapi import Path, Query, Request, Response
from starlette.responses import StreamingResponse

from fnplane_api.bundles.chunks import BundleChunks
from fnplane_api.bundles.garbage_collector import BundleCollector
from fnplane_api.bundles.holds import BundleHolds
from fnplane_api.bundles.runtime_choice import RuntimeChooser
from fnplane_api.bundles.store import BundleStore
from fnplane_api.bundles.uploads import BundleUploads
from fnplane_api.launch_guard import CanLaunch
from fnplane_contracts.accounts import AccountId
from fnplane_contracts.api.bundles import BundleHold, BundleList, Pruned, RuntimeChoice, RuntimeRequest, UploadStatus
from fnplane_contracts.errors import Forbidden
from fnplane_contracts.scopes import Scope
from fnplane_core.clients.icms import IcmsClient
from fnplane_core.identity import Principal
from fnplane_core.service import provided, requires, router
from fnplane_core.service.routing import listing, unaudited, unmetered

routes = router("/v2/nvcf")
internal = router("/internal/v1/accounts/{account}/bundles/{digest}")

BUNDLE_PATH = "/bundles/{digest}"
CHUNK_PATH = "/chunks/{sha256}"

Digest = Annotated[str, Path(pattern=r"^[0-9a-f]{64}$", description="The SHA-256 hash of the bundle's manifest.")]
ChunkHash = Annotated[str, Path(pattern=r"^[0-9a-f]{64}$", description="The SHA-256 hash of the chunk.")]
Uploads = Annotated[BundleUploads, provided(BundleUploads)]
Chunks = Annotated[BundleChunks, provided(BundleChunks)]
Store = Annotated[BundleStore, provided(BundleStore)]
Holds = Annotated[BundleHolds, provided(BundleHolds)]
Collector = Annotated[BundleCollector, provided(BundleCollector)]


_MANIFEST: dict[str, Any] = {"content": {"application/json": {"schema": {"type": "object"}}}}
_CHUNK: dict[str, Any] = {"content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}}


def _raw_body(content: dict[str, Any], description: str) -> dict[str, Any]:
    return {"requestBody": {"required": True, "description": description, **content}}


@routes.put(BUNDLE_PATH, openapi_extra=_raw_body(_MANIFEST, "The manifest, of at most 16 MiB."))
async def begin_upload(digest: Digest, caller: CanLaunch, request: Request, uploads: Uploads) -> UploadStatus:
    """Begin or resume the upload of a bundle, by sending its manifest.

    The response lists the chunks that the account does not have yet. Returns 413 if they would exceed its quota.
    """
    return await uploads.begin(caller.account, digest, request.stream())


@routes.put(
    BUNDLE_PATH + CHUNK_PATH,
    status_code=204,
    openapi_extra=_raw_body(_CHUNK, "The chunk, of at most 8 MiB."),
)
@unaudited
@unmetered
async def upload_chunk(digest: Digest, sha256: ChunkHash, caller: CanLaunch, request: Request, chunks: Chunks) -> None:
    """Upload one chunk of a bundle's files. Returns 400, with the file's name, if the content has another hash."""
    await chunks.put(caller.account, digest, sha256, request.stream())


@routes.post(BUNDLE_PATH + "/completion")
async def finish_upload(digest: Digest, caller: CanLaunch, uploads: Uploads) -> UploadStatus:
    """Finish the upload of a bundle, so that a version or a task can name it.

    If chunks are still missing, the bundle stays incomplete, and the response lists them.
    """
    return await uploads.finish(caller.account, digest)


@routes.get(BUNDLE_PATH, responses={200: _MANIFEST})
async def download_manifest(digest: Digest, caller: CanLaunch, store: Store) -> Response:
    """Download a bundle's manifest."""
    return _download(await store.open_blob(await store.get(caller.account, digest)), "application/json")


@routes.get(BUNDLE_PATH + CHUNK_PATH, response_class=Response, responses={200: _CHUNK})
async def download_chunk(digest: Digest, sha256: ChunkHash, caller: CanLaunch, chunks: Chunks) -> Response:
    """Download one chunk of a bundle's files."""
    return _download(await chunks.read(caller.account, digest, sha256))


@routes.get("/bundles")
@listing
async def list_bundles(
    caller: Annotated[Principal, requires(Scope.REGISTER_FUNCTION)], collector: Collector
) -> BundleList:
    """List the account's bundles, with the versions and tasks that name them and the storage that they use."""
    return await collector.listing(_unrestricted(caller).account)


@routes.delete("/bundles")
async def prune_bundles(
    caller: Annotated[Principal, requires(Scope.REGISTER_FUNCTION)], collector: Collector
) -> Pruned:
    """Remove the account's bundles that no version or task names, including unfinished uploads."""
    return await collector.prune(_unrestricted(caller).account)


@routes.post("/runtime-choices")
@unaudited
async def choose_runtime(
    body: RuntimeRequest,
    caller: CanLaunch,
    chooser: Annotated[RuntimeChooser, provided(RuntimeChooser)],
    icms: Annotated[IcmsClient, provided(IcmsClient)],
) -> RuntimeChoice:
    """Ask whether a bundle should run as a process or in a container, and with which image and Python.

    The request changes nothing.
    """
    clusters = await icms.clusters_open_to(caller.account)
    return chooser.choose(body, clusters, may_run_process=Scope.RUN_PROCESS in caller.scopes)


@internal.get("", dependencies=[requires(Scope.READ_BUNDLES)])
async def read_manifest(account: AccountId, digest: Digest, store: Store) -> Response:
    """Read a bundle's manifest, for a cluster that runs the bundle."""
    return _download(await store.open_blob(await store.get(account, digest)), "application/json")


@internal.get(CHUNK_PATH, response_class=Response, responses={200: _CHUNK}, dependencies=[requires(Scope.READ_BUNDLES)])
async def read_chunk(account: AccountId, digest: Digest, sha256: ChunkHash, chunks: Chunks) -> Response:
    """Read a chunk of a bundle, for a cluster that runs the bundle."""
    return _download(await chunks.read(account, digest, sha256))


@internal.put("/holds/{task_id}", status_code=204, dependencies=[requires(Scope.HOLD_BUNDLES)])
async def hold_bundle(account: AccountId, digest: Digest, task_id: UUID, body: BundleHold, holds: Holds) -> None:
    """Check a new task's bundle, and keep it while the task is being stored."""
    await holds.hold(account, task_id, body.bundle.changed(digest=digest), body.secret_names)


@internal.delete("/holds/{task_id}", status_code=204, dependencies=[requires(Scope.HOLD_BUNDLES)])
async def release_bundle(
    account: AccountId,
    digest: Digest,
    task_id: UUID,
    holds: Holds,
    collector: Collector,
    is_gone: Annotated[bool, Query(alias="isGone", description="Whether the task has been deleted.")] = False,
) -> None:
    """Report that a task which names a bundle has been stored or deleted."""
    await holds.release(account, digest, task_id, is_used=True)
    if is_gone:
        collector.loop.wake(account)


def _unrestricted(caller: Principal) -> Principal:
    if not caller.covers():
        raise Forbidden("Bundles belong to the whole account, and this credential covers only some of its functions.")
    return caller


def _download(blob: tuple[int, AsyncIterator[bytes]], media_type: str = "application/octet-stream") -> Response:
    size, content = blob
    # A browser must never render a tenant's upload as a page of this origin.
    headers = {"content-length": str(size), "content-disposition": "attachment", "x-content-type-options": "nosniff"}
    return StreamingResponse(content, media_type=media_type, headers=headers)
