"""The client's methods for bundles, which are the uploaded folders that functions and tasks run in."""

from typing import Any

from fnplane.client.models import Storage
from fnplane.client.session import ApiSession, path_segment, require_success


class BundleMethods:
    """The client's methods that upload, read and prune bundles."""

    _session: ApiSession

    async def begin_upload(self, digest: str, manifest: bytes) -> list[str]:
        """Send a bundle's manifest, whose SHA-256 hash is `digest`, and return the hashes of the chunks to upload."""
        return list((await self._bundle_request("PUT", digest, content=manifest))["missingChunks"])

    async def upload_chunk(self, digest: str, sha256: str, content: bytes) -> None:
        """Upload one chunk of a bundle."""
        await self._bundle_request("PUT", digest, "chunks", sha256, content=content)

    async def finish_upload(self, digest: str) -> list[str]:
        """Finish a bundle's upload, and return the hashes of any chunks that are still missing."""
        return list((await self._bundle_request("POST", digest, "completion"))["missingChunks"])

    async def download_chunk(self, digest: str, sha256: str) -> bytes:
        """Download one chunk of a bundle."""
        async with self._session.open_stream("GET", self._bundle_path(digest, "chunks", sha256)) as response:
            await require_success(response)
            return await response.aread()

    async def storage(self) -> Storage:
        """Return the account's bundles, and the storage that they use."""
        return Storage.of(await self._bundle_request("GET"))

    async def prune(self) -> int:
        """Remove the bundles that no version or task names, and return the number of bytes freed."""
        return int((await self._bundle_request("DELETE", timeout=None))["freedBytes"])

    async def _bundle_request(self, method: str, *segments: str, **options: Any) -> Any:
        return await self._session.request_json(method, self._bundle_path(*segments), **options)

    def _bundle_path(self, *segments: str) -> str:
        return "/".join([self._session.account_root("/v2/nvcf"), "bundles", *map(path_segment, segments)])
