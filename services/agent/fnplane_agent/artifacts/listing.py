"""Lists the files that make up a model, or a resource (other data that an instance needs).

The files can be at an HTTPS URL, in a Hugging Face repository or in S3.
"""

from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from fnmatch import fnmatchcase
from urllib.parse import quote, urlencode
from xml.etree import ElementTree

from pydantic import Field, NonNegativeInt, TypeAdapter

from fnplane_agent.artifacts.files import MAX_FILES, safe_relative_path
from fnplane_agent.artifacts.remote import Digest, RemoteFile, SourceClient, retry_while_progressing
from fnplane_contracts.artifacts import ArtifactSource
from fnplane_contracts.base import ApiModel
from fnplane_contracts.errors import Forbidden, Invalid

_MAX_PAGES = 1000
_TOO_MANY_PAGES = f"Its list of files has more than {_MAX_PAGES} pages."

Files = AsyncGenerator[RemoteFile, None]


async def list_files(remote: SourceClient) -> list[RemoteFile]:
    """List the files to download for a model, or for another set of files that an instance needs.

    Only the files that pass the include and exclude patterns in `remote.source` are listed. Raises `Invalid` if there
    are none.
    """
    source, files_by_name = remote.source, dict[str, RemoteFile]()
    try:
        async with aclosing(
            {"https": _list_https, "hf": _list_hugging_face, "s3": _list_s3}[source.scheme](remote)
        ) as files:
            async for file in files:
                if _is_wanted(file.name, source):
                    files_by_name[safe_relative_path(file.name)] = file
                if len(files_by_name) > MAX_FILES:
                    raise Invalid(f"It has more than {MAX_FILES} files.")
    except (ValueError, ElementTree.ParseError):
        raise Invalid(f"{source.registry} responded with something other than a list of files.") from None
    if not files_by_name:
        raise Invalid("It has no files" + (" that include and exclude leave." if _is_filtered(source) else "."))
    return list(files_by_name.values())


def _is_filtered(source: ArtifactSource) -> bool:
    return bool(source.include or source.exclude)


def _is_wanted(name: str, source: ArtifactSource) -> bool:
    is_included = any(fnmatchcase(name, pattern) for pattern in source.include or ("*",))
    return is_included and not any(fnmatchcase(name, pattern) for pattern in source.exclude)


def _expected_digest(source: ArtifactSource) -> Digest | None:
    return Digest("sha256", source.sha256) if source.sha256 else None


async def _list_https(remote: SourceClient) -> Files:
    yield RemoteFile(remote.source.path, remote.source.url, digest=_expected_digest(remote.source))


class _Commit(ApiModel):
    sha: str = Field(pattern="^[0-9a-f]{40,64}$")


class _LargeFile(ApiModel):
    oid: str


class _TreeEntry(ApiModel):
    type: str
    path: str
    oid: str
    size: NonNegativeInt = 0
    lfs: _LargeFile | None = None

    @property
    def digest(self) -> Digest | None:
        if self.lfs is None:
            return Digest("git", self.oid)
        return None if "*" in self.lfs.oid else Digest("sha256", self.lfs.oid)  # A gated repository may mask the hash.


async def _list_hugging_face(remote: SourceClient) -> Files:
    """Yield the files of a Hugging Face repository, all from one commit even if the branch moves meanwhile."""
    source = remote.source
    api = f"{source.url}/api/{'' if source.path.count('/') > 1 else 'models/'}{source.path}"
    body, _ = await remote.read_page(f"{api}/revision/{quote(source.revision, safe='')}")
    commit = _Commit.model_validate_json(body).sha
    url = f"{api}/tree/{commit}?recursive=true"
    for _ in range(_MAX_PAGES):
        body, next_url = await remote.read_page(url)
        for entry in TypeAdapter(list[_TreeEntry]).validate_json(body):
            if entry.type == "file":
                address = f"{source.url}/{source.path}/resolve/{commit}/{quote(entry.path)}"
                yield RemoteFile(entry.path, address, entry.size, entry.digest)
        if next_url is None:
            return
        url = next_url
    raise Invalid(_TOO_MANY_PAGES)


async def _list_s3(remote: SourceClient) -> Files:
    """Yield the files at an S3 location.

    If the location's path is the key of an object, yield only that object. Otherwise treat the path as a prefix, and
    yield every object under it. If the source sets `sha256` or `unpack`, a path without a trailing slash is always
    taken to be one object's key.
    """
    source = remote.source
    url, name = f"{source.url}/{quote(source.path)}", source.path.rpartition("/")[2]
    if name and (source.sha256 or source.unpack or await retry_while_progressing(lambda: _exists(remote, url))):
        yield RemoteFile(name, url, digest=_expected_digest(source))
        return
    if source.sha256:
        raise Invalid("A sha256 is that of one object, and the URI names a directory.")
    prefix = f"{source.path}/" if name else source.path
    query = {"list-type": "2", "prefix": prefix}
    for _ in range(_MAX_PAGES):
        body, _ = await remote.read_page(f"{source.url}/?{urlencode(query, quote_via=quote)}")
        page = ElementTree.fromstring(body)
        for entry in page.iterfind("{*}Contents"):
            key, size = entry.findtext("{*}Key", ""), int(entry.findtext("{*}Size", ""))
            if not key.endswith("/"):  # S3 consoles create such objects to represent folders.
                address = f"{source.url}/{quote(key)}"
                yield RemoteFile(
                    key.removeprefix(prefix), address, max(0, size), etag=entry.findtext("{*}ETag") or None
                )
        if not (token := page.findtext("{*}NextContinuationToken")):
            return
        query["continuation-token"] = token
    raise Invalid(_TOO_MANY_PAGES)


async def _exists(remote: SourceClient, url: str) -> bool:
    with suppress(Forbidden):
        async with remote.open(url, method="HEAD"):
            return True
    return False
