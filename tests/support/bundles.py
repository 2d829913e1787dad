"""Builds bundles in memory, and uploads them through the HTTP API."""

from fnplane_api.bundles.store import blob_folder
from fnplane_contracts.bundles import CHUNK_BYTES, BundleFile, BundleLink, Manifest, sha256_of
from tests.support.live_files import matching
from tests.support.plane import ok

BUNDLES = "/v2/nvcf/bundles"
BASE_IMAGE = "registry.example/python:3.12"


def blobs_of(up, account):
    """Return the files in which `fnplane up` keeps an account's manifests and chunks, including temporary ones."""
    return matching(up.data_dir / "blobs" / blob_folder(account), "*")


class Bundle:
    """A bundle with the given `files`, which maps each path to its content as text or bytes.

    `links` maps the path of each symbolic link to its target. Nothing is checked, so a test can build a bad bundle.

    The methods take a `client`, which is an HTTP client such as `plane.http`, or a `Team`.
    """

    def __init__(self, files, *, links=None, directories=(), executable=()):
        self.chunks, listed = {}, []
        for path, content in files.items():
            data = content.encode() if isinstance(content, str) else content
            pieces = [data[start : start + CHUNK_BYTES] for start in range(0, len(data), CHUNK_BYTES)]
            hashes = [*map(sha256_of, pieces)]
            self.chunks |= zip(hashes, pieces, strict=True)
            listed.append(BundleFile(path=path, size=len(data), chunks=hashes, executable=path in executable))
        listed_links = [BundleLink(path=path, target=target) for path, target in (links or {}).items()]
        self.manifest = Manifest(files=listed, links=listed_links, directories=list(directories)).encode()
        self.digest = sha256_of(self.manifest)
        self.path = f"{BUNDLES}/{self.digest}"

    def program(self, command="python main.py", image=BASE_IMAGE, **environment):
        """Return the fields with which a function or task runs this bundle. For a process, `image` is `process://`."""
        reference = {"digest": self.digest} | ({"environment": environment} if environment else {})
        return {"containerImage": image, "containerArgs": command, "bundle": reference}

    def begin(self, client):
        return client.request("PUT", self.path, content=self.manifest)

    def put_chunk(self, client, sha256, content=None):
        content = self.chunks[sha256] if content is None else content
        return client.request("PUT", f"{self.path}/chunks/{sha256}", content=content)

    def finish(self, client):
        return client.request("POST", f"{self.path}/completion")

    def upload(self, client):
        """Upload the manifest and the chunks that the account lacks, and return this bundle."""
        for sha256 in ok(self.begin(client))["missingChunks"]:
            ok(self.put_chunk(client, sha256), 204)
        assert ok(self.finish(client)) == {"isComplete": True, "missingChunks": []}
        return self

    def assert_stored(self, client):
        """Assert that the manifest and every chunk can be downloaded, and have the right content."""
        assert client.request("GET", self.path).content == self.manifest
        for sha256, content in self.chunks.items():
            assert ok(client.request("GET", f"{self.path}/chunks/{sha256}")) == content
