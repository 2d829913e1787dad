"""Models and resources: files that are downloaded for an instance, and the URIs that say from where."""

import hashlib
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from itertools import permutations
from typing import Annotated, Protocol
from urllib.parse import SplitResult, unquote, urlsplit

from pydantic import Field

from fnplane_core.wire import Choice, Document, Duration

MOST_ARTIFACTS = 32
MAX_BYTES = 2 << 40
IDLE_TIMEOUT = timedelta(hours=24)
ARCHIVES = (".tar", ".tar.gz", ".tgz", ".zip")

_NAME = re.compile(r"\w[\w.+@-]{0,127}(/\w[\w.+@-]{0,127})*", re.ASCII)
_REPOSITORY = re.compile(r"(?P<repository>(datasets/)?\w[\w.-]*/\w[\w.-]*)(@(?P<revision>\w[\w./-]*))?/?", re.ASCII)
_BUCKET = re.compile(r"[a-z0-9][a-z0-9._-]{1,62}")
_PORTS = {"https": 443, "http": 80}
_OPTIONS = {
    "hf": ("endpoint", "include", "exclude"),
    "https": ("sha256", "unpack"),
    "s3": ("endpoint", "region", "include", "exclude", "sha256", "unpack"),
}


IdleTimeout = Annotated[Duration, Field(ge=timedelta(seconds=1))]


def sweep_seconds(idle_timeout: timedelta) -> float:
    """How often a cache is looked over, which is also how it learns that an entry is still in use."""
    return min(idle_timeout / 4, timedelta(hours=1)).total_seconds()


class Kind(Choice):
    """Its value names the field that lists them, and the directory that they are in."""

    MODEL = "models"
    RESOURCE = "resources"


@dataclass(frozen=True)
class Source:
    """What a URI says."""

    scheme: str
    url: str
    """Of the file for `https`, of the hub for `hf`, and of the bucket for `s3`."""
    registry: str
    """The host whose credentials it takes."""
    path: str
    """A file's name, a repository, or a key."""
    revision: str = "main"
    region: str = "us-east-1"
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    sha256: str | None = None
    unpack: bool = False


class Artifact(Document):
    kind: Kind
    name: str
    version: str = ""
    uri: str

    @property
    def source(self) -> Source:
        return parse(self.uri)

    def secrets_path(self, account: str) -> str:
        return artifact_secrets_path(account, self.kind, self.source.registry)


class Listed(Protocol):
    """An entry of a definition's `models` or `resources`."""

    @property
    def name(self) -> str: ...
    @property
    def version(self) -> str | None: ...
    @property
    def uri(self) -> str | None: ...


def artifact_secrets_path(account: str, kind: Kind, registry: str) -> str:
    """Where in `ess` an instance finds the credentials for a host: base64 `user:password`, by id."""
    return f"accounts/{account}/{kind}-secrets/{hashlib.sha256(registry.encode()).hexdigest()[:32]}"


def artifacts_of(models: Iterable[Listed] | None, resources: Iterable[Listed] | None) -> list[Artifact]:
    """An LLM function's model may have no `uri`, and then only names what the image serves."""
    return [
        Artifact(kind=kind, name=it.name, version=it.version or "", uri=it.uri)
        for kind, listed in ((Kind.MODEL, models), (Kind.RESOURCE, resources))
        for it in listed or ()
        if it.uri
    ]


def check_artifacts(artifacts: Sequence[Artifact]) -> None:
    """Raises `ValueError`."""
    if len(artifacts) > MOST_ARTIFACTS:
        raise ValueError(f"models and resources can list {MOST_ARTIFACTS} downloads together")
    for it in artifacts:
        if not _NAME.fullmatch(it.name):
            raise ValueError(f"{it.kind}: the name {it.name!r} must be a plain relative path, such as llama-3")
        try:
            parse(it.uri)
        except ValueError as error:
            raise ValueError(f"{it.kind}: the uri of {it.name} {error}") from None
    for one, other in permutations(artifacts, 2):
        if one.kind is other.kind and f"{other.name}/".startswith(f"{one.name}/"):
            raise ValueError(f"{one.kind}: the directories of {one.name} and {other.name} overlap")


def parse(uri: str) -> Source:
    """Options follow a `#`, as the query of an `https` URI is its server's. A `ValueError` ends a sentence about it."""
    address, _, fragment = uri.partition("#")
    scheme, _, rest = address.partition("://")
    if scheme not in _OPTIONS:
        raise ValueError("must begin with hf://, https:// or s3://")
    options = _options(fragment, _OPTIONS[scheme])
    revision, region = Source.revision, options.get("region", Source.region)
    if scheme == "https":
        url, (registry, parts) = address, _server(address, "https")
        path = unquote(parts.path.rpartition("/")[2])
        if not path or (registry == "api.ngc.nvidia.com" and path == "files"):
            raise ValueError("must name one file, and not a directory or NGC's list of a model's files")
    elif scheme == "hf":
        if not (match := _REPOSITORY.fullmatch(rest)):
            raise ValueError("must be like hf://owner/repository or hf://owner/repository@revision")
        url = options.get("endpoint", "https://huggingface.co").rstrip("/")
        registry, path = _server(url, "https")[0], match["repository"]
        revision = (match["revision"] or revision).rstrip("/")
    else:
        bucket, _, key = rest.partition("/")
        if not _BUCKET.fullmatch(bucket) or "?" in key:
            raise ValueError("must be like s3://bucket/key, with any options after a #")
        url, registry, path = *_bucket(bucket, options.get("endpoint"), region), unquote(key)
    if options.get("unpack") == "true" and not path.endswith(ARCHIVES):
        raise ValueError(f"can be unpacked only if it ends with one of {', '.join(ARCHIVES)}")
    include, exclude = (tuple(filter(None, options.get(it, "").split(","))) for it in ("include", "exclude"))
    sha256, unpack = options.get("sha256", "").lower() or None, options.get("unpack") == "true"
    return Source(scheme, url, registry, path, revision, region, include, exclude, sha256, unpack)


def _options(fragment: str, known: tuple[str, ...]) -> dict[str, str]:
    patterns = {
        "sha256": ("[0-9a-fA-F]{64}", "64 hexadecimal digits"),
        "unpack": ("true|false", "true or false"),
        "region": ("[a-z0-9-]{1,40}", "a name such as eu-west-1"),
        "endpoint": (r"[^?#\s]+", "a URL with no query"),
    }
    options: dict[str, str] = {}
    for name, _, value in (pair.partition("=") for pair in fragment.split("&") if pair):
        if name not in known or name in options:
            raise ValueError(f"can have only these options after its #, each once: {', '.join(known)}")
        options[name] = unquote(value)
        pattern, meaning = patterns.get(name, (".+", "a list such as *.json,*.safetensors"))
        if not re.fullmatch(pattern, options[name]):
            raise ValueError(f"must have {meaning} as its {name}")
    return options


def _bucket(bucket: str, endpoint: str | None, region: str) -> tuple[str, str]:
    if endpoint:  # A signature does not give its key away, so plain HTTP will do.
        return f"{endpoint.rstrip('/')}/{bucket}", _server(endpoint, "https", "http")[0]
    host = f"s3.{region}.amazonaws.com"  # Its certificate covers no bucket with a dot in its name.
    return f"https://{host}/{bucket}" if "." in bucket else f"https://{bucket}.{host}", "s3.amazonaws.com"


def _server(url: str, *schemes: str) -> tuple[str, SplitResult]:
    try:
        parts = urlsplit(url)
        port = parts.port
    except ValueError:
        raise ValueError("has a malformed host or port") from None
    if parts.scheme not in schemes or not parts.hostname or port == 0:
        raise ValueError(f"must name a server as {' or '.join(f'{it}://host' for it in schemes)}")
    if "@" in parts.netloc:
        raise ValueError("must hold no login: add a registry credential for its host")
    return parts.netloc.lower().removesuffix(f":{_PORTS[parts.scheme]}"), parts
