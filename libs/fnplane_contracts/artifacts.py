"""Artifacts, which are the models and resources downloaded for an instance, and the parsing of their URIs."""

import hashlib
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from itertools import permutations
from urllib.parse import SplitResult, unquote, urlsplit

from fnplane_contracts.base import ExtensibleModel
from fnplane_contracts.enums import CaseInsensitiveEnum

MAX_ARTIFACTS = 32
MAX_MODEL_BYTES = 2 << 40
IDLE_TIMEOUT = timedelta(hours=24)
ARCHIVE_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".zip")

_NAME = re.compile(r"\w[\w.+@-]{0,127}(/\w[\w.+@-]{0,127})*", re.ASCII)
_REPOSITORY = re.compile(r"(?P<repository>(datasets/)?\w[\w.-]*/\w[\w.-]*)(@(?P<revision>\w[\w./-]*))?/?", re.ASCII)
_BUCKET = re.compile(r"[a-z0-9][a-z0-9._-]{1,62}")
_DEFAULT_PORTS = {"https": 443, "http": 80}
_OPTIONS_BY_SCHEME = {
    "hf": ("endpoint", "include", "exclude"),
    "https": ("sha256", "unpack"),
    "s3": ("endpoint", "region", "include", "exclude", "sha256", "unpack"),
}


def sweep_seconds(idle_timeout: timedelta) -> float:
    """Return how many seconds to wait between cleanups of the cache of downloaded models and resources.

    A cleanup evicts the entries that have been unused for `idle_timeout`. It also records which entries are still in
    use, so it must run several times within that timeout. The interval is a quarter of the timeout, and at most an
    hour.
    """
    return min(idle_timeout / 4, timedelta(hours=1)).total_seconds()


class ArtifactKind(CaseInsensitiveEnum):
    """Whether a download for an instance (an artifact) is a model or a resource.

    The enum's value, `models` or `resources`, has two uses. It names the field that lists such artifacts in a
    function's or task's definition. It also names the directory that they are downloaded into.
    """

    MODEL = "models"
    RESOURCE = "resources"


@dataclass(frozen=True)
class ArtifactSource:
    """Where and how to download a model or other set of files (an artifact), as parsed from its URI."""

    scheme: str
    url: str
    """The URL to download from.

    It is the file's URL for an `https://` URI, the Hugging Face hub's URL for `hf://`, and the bucket's URL for
    `s3://`.
    """
    registry: str
    """The host name under which the account's credentials for downloading this artifact are saved."""
    path: str
    """What to download.

    It is a file name for an `https://` URI, and a repository for `hf://`. For `s3://`, it is either one object's key or
    the prefix of a directory of objects.
    """
    revision: str = "main"
    region: str = "us-east-1"
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    sha256: str | None = None
    unpack: bool = False


class Artifact(ExtensibleModel):
    """A model or resource to download before an instance starts."""

    kind: ArtifactKind
    """Whether this download is a model or a resource (any other set of files that an instance needs)."""
    name: str
    """The directory that the artifact is downloaded into, relative to the `models` or `resources` directory."""
    version: str = ""
    """The version of the model or resource, as the user specified it. Empty if none was specified."""
    uri: str
    """Where to download from: an `hf://`, `https://` or `s3://` URI."""

    @property
    def source(self) -> ArtifactSource:
        return parse_artifact_uri(self.uri)

    def secrets_path(self, account: str) -> str:
        return artifact_secrets_path(account, self.kind, self.source.registry)


class ArtifactEntry(ExtensibleModel):
    """An entry in the `models` or `resources` list of a function or task. Subclasses add their own limits."""

    name: str
    """The name of the model or resource."""
    version: str | None = None
    """The version of the model or resource."""
    uri: str | None = None
    """The URI from which the model or resource is downloaded."""


def artifact_secrets_path(account: str, kind: ArtifactKind, registry: str) -> str:
    """Return the path in `ess` (the secret store) of an account's download credentials for a host.

    The secret at that path maps each credential's id to the base64 encoding of `user:password`.
    """
    return f"accounts/{account}/{kind}-secrets/{hashlib.sha256(registry.encode()).hexdigest()[:32]}"


def artifacts_of(models: Iterable[ArtifactEntry] | None, resources: Iterable[ArtifactEntry] | None) -> list[Artifact]:
    """Return the artifacts to download for a function's or task's `models` and `resources`.

    An entry without a `uri` has nothing to download, and is skipped. An LLM function uses such an entry only to name a
    model that its container already has or fetches by itself.
    """
    return [
        Artifact(kind=kind, name=entry.name, version=entry.version or "", uri=entry.uri)
        for kind, entries in ((ArtifactKind.MODEL, models), (ArtifactKind.RESOURCE, resources))
        for entry in entries or ()
        if entry.uri
    ]


def check_artifacts(artifacts: Sequence[Artifact]) -> None:
    """Raise `ValueError` for too many artifacts, an invalid name or URI, or overlapping directories."""
    if len(artifacts) > MAX_ARTIFACTS:
        raise ValueError(f"models and resources can list at most {MAX_ARTIFACTS} downloads together")
    for artifact in artifacts:
        if not _NAME.fullmatch(artifact.name):
            raise ValueError(
                f"{artifact.kind}: the name {artifact.name!r} must be a plain relative path, such as llama-3"
            )
        try:
            parse_artifact_uri(artifact.uri)
        except ValueError as error:
            raise ValueError(f"{artifact.kind}: the uri of {artifact.name} {error}") from None
    for one, other in permutations(artifacts, 2):
        if one.kind is other.kind and f"{other.name}/".startswith(f"{one.name}/"):
            raise ValueError(f"{one.kind}: the directories of {one.name} and {other.name} overlap")


def parse_artifact_uri(uri: str) -> ArtifactSource:
    """Parse the URI from which to download a model or another set of files, or raise `ValueError`.

    In the URI, fnplane's own download options follow a `#`. They cannot follow a `?`, because the query of an `https`
    URI is sent to the server.

    The error's message is the end of a sentence, such as "must begin with hf://". The caller completes the sentence by
    putting "the uri of NAME" before it.
    """
    address, _, fragment = uri.partition("#")
    scheme, _, rest = address.partition("://")
    if scheme not in _OPTIONS_BY_SCHEME:
        raise ValueError("must begin with hf://, https:// or s3://")
    options = _parse_options(fragment, _OPTIONS_BY_SCHEME[scheme])
    revision, region = ArtifactSource.revision, options.get("region", ArtifactSource.region)
    if scheme == "https":
        url, (registry, parts) = address, _parse_server(address, "https")
        path = unquote(parts.path.rpartition("/")[2])
        if not path or (registry == "api.ngc.nvidia.com" and path == "files"):
            raise ValueError("must name one file, and not a directory or NGC's list of a model's files")
    elif scheme == "hf":
        if not (match := _REPOSITORY.fullmatch(rest)):
            raise ValueError("must be like hf://owner/repository or hf://owner/repository@revision")
        url = options.get("endpoint", "https://huggingface.co").rstrip("/")
        registry, path = _parse_server(url, "https")[0], match["repository"]
        revision = (match["revision"] or revision).rstrip("/")
    else:
        bucket, _, key = rest.partition("/")
        if not _BUCKET.fullmatch(bucket) or "?" in key:
            raise ValueError("must be like s3://bucket/key, with any options after a #")
        url, registry, path = *_bucket_location(bucket, options.get("endpoint"), region), unquote(key)
    if options.get("unpack") == "true" and not path.endswith(ARCHIVE_SUFFIXES):
        raise ValueError(f"can be unpacked only if it ends with one of {', '.join(ARCHIVE_SUFFIXES)}")
    include, exclude = (tuple(filter(None, options.get(it, "").split(","))) for it in ("include", "exclude"))
    sha256, unpack = options.get("sha256", "").lower() or None, options.get("unpack") == "true"
    return ArtifactSource(scheme, url, registry, path, revision, region, include, exclude, sha256, unpack)


def _parse_options(fragment: str, allowed: tuple[str, ...]) -> dict[str, str]:
    patterns = {
        "sha256": ("[0-9a-fA-F]{64}", "64 hexadecimal digits"),
        "unpack": ("true|false", "true or false"),
        "region": ("[a-z0-9-]{1,40}", "a name such as eu-west-1"),
        "endpoint": (r"[^?#\s]+", "a URL with no query"),
    }
    options: dict[str, str] = {}
    for name, _, value in (pair.partition("=") for pair in fragment.split("&") if pair):
        if name not in allowed or name in options:
            raise ValueError(f"can have only these options after its #, each once: {', '.join(allowed)}")
        options[name] = unquote(value)
        pattern, meaning = patterns.get(name, (".+", "a list such as *.json,*.safetensors"))
        if not re.fullmatch(pattern, options[name]):
            raise ValueError(f"must have {meaning} as its {name}")
    return options


def _bucket_location(bucket: str, endpoint: str | None, region: str) -> tuple[str, str]:
    """Return an S3 bucket's URL, and the host name under which to look up credentials for the bucket."""
    if endpoint:  # An S3 signature does not reveal the secret key, so plain HTTP is allowed.
        return f"{endpoint.rstrip('/')}/{bucket}", _parse_server(endpoint, "https", "http")[0]
    host = f"s3.{region}.amazonaws.com"  # AWS's wildcard certificate does not cover a bucket with a dot in its name.
    return f"https://{host}/{bucket}" if "." in bucket else f"https://{bucket}.{host}", "s3.amazonaws.com"


def _parse_server(url: str, *schemes: str) -> tuple[str, SplitResult]:
    """Return a URL's lower-case `host[:port]` without a default port, and the URL's parts."""
    try:
        parts = urlsplit(url)
        port = parts.port
    except ValueError:
        raise ValueError("has a malformed host or port") from None
    if parts.scheme not in schemes or not parts.hostname or port == 0:
        raise ValueError(f"must name a server as {' or '.join(f'{it}://host' for it in schemes)}")
    if "@" in parts.netloc:
        raise ValueError("must hold no user name or password: add a registry credential for its host")
    return parts.netloc.lower().removesuffix(f":{_DEFAULT_PORTS[parts.scheme]}"), parts
