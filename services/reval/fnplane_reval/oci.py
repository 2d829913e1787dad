"""A read-only client of the OCI distribution protocol, which pulls charts and checks that images exist."""

import hashlib
import re
from dataclasses import dataclass
from typing import Self, TypeVar
from urllib.request import parse_http_list, parse_keqv_list

import httpx
from pydantic import Field, ValidationError

from fnplane_core.workloads import canonical_registry, registry_of
from fnplane_reval.shapes import Shape
from fnplane_reval.web import REFUSED, Answer, Unfetched, Web, refusal

S = TypeVar("S", bound=Shape)

_NAME = r"[a-z0-9]+((\.|__?|-+)[a-z0-9]+)*"
_REFERENCE = re.compile(
    rf"(?P<repository>{_NAME}(/{_NAME})*)(:(?P<tag>\w[\w.+-]{{0,127}}))?(@(?P<digest>sha256:[0-9a-f]{{64}}))?", re.ASCII
)
HOST = re.compile(r"([A-Za-z0-9_.-]+|\[[0-9a-fA-F:]+\])(:[0-9]{1,5})?")
_VERSION = re.compile(r"v?(\d{1,20})\.(\d{1,20})\.(\d{1,20})(-[A-Za-z0-9.-]+)?(_[A-Za-z0-9.-]+)?")
_MANIFESTS = ", ".join(
    f"application/vnd.{kind}+json"
    for kind in (
        "oci.image.manifest.v1",
        "oci.image.index.v1",
        "docker.distribution.manifest.v2",
        "docker.distribution.manifest.list.v2",
    )
)
_CHART_LAYERS = ("application/vnd.cncf.helm.chart.content.v1.tar+gzip", "application/tar+gzip")
_DOCUMENT_BYTES = 2**20


@dataclass(frozen=True)
class Reference:
    """The address of a chart or an image in an OCI registry."""

    host: str
    repository: str
    version: str | None
    """A digest or a tag, or None if the reference has neither."""

    @classmethod
    def parse(cls, text: str) -> Self:
        host, _, rest = text.partition("/")
        match = _REFERENCE.fullmatch(rest) if len(text) <= 1024 else None
        if match is None or not HOST.fullmatch(host):
            raise Unfetched("It is not a valid reference. Write it as host/repository:tag.")
        return cls(host.lower(), match["repository"], match["digest"] or match["tag"])

    @classmethod
    def of_image(cls, image: str) -> Self:
        """Parse a container image's name, applying Docker's default registry and `library` namespace."""
        host, (first, slash, rest) = registry_of(image), image.partition("/")
        path = rest if slash and canonical_registry(first) == host else image
        return cls.parse(f"{host}/library/{path}" if host == "docker.io" and "/" not in path else f"{host}/{path}")


class _Layer(Shape):
    media_type: str
    digest: str


class _Manifest(Shape):
    layers: tuple[_Layer, ...] = ()


class _Tags(Shape):
    tags: tuple[str, ...] = ()


class _Token(Shape):
    token: str = ""
    access_token: str = Field("", alias="access_token")


class Repository:
    """One repository in an OCI registry, accessed with each of the given Authorization values in turn.

    `credential_kind` is the kind of registry credential that error messages tell the user to check.
    """

    def __init__(self, web: Web, reference: Reference, logins: list[str | None], kind: str) -> None:
        self._web = web
        self._reference = reference
        self._logins = logins
        self._kind = kind
        host = "registry-1.docker.io" if canonical_registry(reference.host) == "docker.io" else reference.host
        self._base = f"{web.origin_of(host)}/v2/{reference.repository}"

    async def manifest(self, version: str) -> bytes:
        # A tag cannot contain a plus sign, so Helm replaces it with an underscore.
        manifest = await self._get(f"manifests/{version.replace('+', '_')}", _DOCUMENT_BYTES)
        return _verified(manifest, version) if version.startswith("sha256:") else manifest

    async def chart(self, limit: int) -> bytes:
        """Download the chart's archive and verify its digest.

        An archive larger than `limit` bytes is returned truncated but still over the limit, for the caller to reject.
        """
        manifest = self._parse(_Manifest, await self.manifest(self._reference.version or await self._newest()))
        layer = next((it for it in manifest.layers if it.media_type in _CHART_LAYERS), None)
        if layer is None or not re.fullmatch("sha256:[0-9a-f]{64}", layer.digest):
            raise Unfetched("It is not a Helm chart. Push one with `helm push`.")
        archive = await self._get(f"blobs/{layer.digest}", limit)
        return archive if len(archive) > limit else _verified(archive, layer.digest)

    async def _newest(self) -> str:
        """Return the tag with the highest semantic version. A release ranks above its pre-releases."""
        tags = self._parse(_Tags, await self._get("tags/list", _DOCUMENT_BYTES)).tags
        if not (versions := [match for tag in tags if (match := _VERSION.fullmatch(tag))]):
            raise Unfetched("It has no tag that is a version. Name its tag, as in :1.0.0.")
        return max(versions, key=lambda it: (*map(int, it.groups()[:3]), not it[4], it[0]))[0]

    async def _get(self, path: str, limit: int) -> bytes:
        url, accept = f"{self._base}/{path}", {"accept": _MANIFESTS}
        for login in self._logins:
            answer = await self._web.get(url, login, limit, accept)
            if answer.status == 401 and (token := await self._token(answer, login)):
                answer = await self._web.get(url, f"Bearer {token}", limit, accept)
            if answer.status == 200:
                return answer.body
            if answer.status not in REFUSED:
                break
        raise refusal(self._reference.host, answer.status, self._kind)

    async def _token(self, challenged: Answer, login: str | None) -> str | None:
        """Return a bearer token from the service that a 401 response names, or an empty value if none is granted."""
        scheme, _, rest = challenged.headers.get("www-authenticate", "").partition(" ")
        if scheme.lower() != "bearer":
            return None
        try:
            challenge = parse_keqv_list(parse_http_list(rest))
            asked = {"service": challenge.get("service", ""), "scope": f"repository:{self._reference.repository}:pull"}
            realm = httpx.URL(challenge["realm"]).copy_merge_params(asked)
        except (ValueError, LookupError, httpx.InvalidURL):
            raise self._not_a_registry() from None
        answer = await self._web.get(realm, login, _DOCUMENT_BYTES)
        granted = self._parse(_Token, answer.body) if answer.status == 200 else _Token()
        return granted.token or granted.access_token

    def _parse(self, shape: type[S], body: bytes) -> S:
        try:
            return shape.model_validate_json(body)
        except ValidationError:
            raise self._not_a_registry() from None

    def _not_a_registry(self) -> Unfetched:
        return Unfetched(f"{self._reference.host} does not answer as an OCI registry does. Check the address.")


def _verified(content: bytes, digest: str) -> bytes:
    if f"sha256:{hashlib.sha256(content).hexdigest()}" != digest:
        raise Unfetched(f"Its content does not match its digest, {digest}. Push it again.")
    return content
