"""A read-only client of the OCI distribution protocol, which pulls charts and resolves images' tags."""

import hashlib
import re
from dataclasses import dataclass
from typing import Self, TypeVar
from urllib.request import parse_http_list, parse_keqv_list

import httpx2 as httpx
from pydantic import Field, ValidationError

from fnplane_contracts.images import qualified_name
from fnplane_contracts.workloads import canonical_registry
from fnplane_reval.errors import FetchError, NoSuchManifest
from fnplane_reval.fetcher import DENIED_STATUSES, Fetcher, FetchResponse, is_outage, status_error
from fnplane_reval.kube_models import AliasOnlyModel

S = TypeVar("S", bound=AliasOnlyModel)

_NAME = r"[a-z0-9]+((\.|__?|-+)[a-z0-9]+)*"
_REFERENCE = re.compile(
    rf"(?P<repository>{_NAME}(/{_NAME})*)(:(?P<tag>\w[\w.+-]{{0,127}}))?(@(?P<digest>sha256:[0-9a-f]{{64}}))?", re.ASCII
)
HOST = re.compile(r"([A-Za-z0-9_.-]+|\[[0-9a-fA-F:]+\])(:[0-9]{1,5})?")
_VERSION = re.compile(r"v?(\d{1,20})\.(\d{1,20})\.(\d{1,20})(-[A-Za-z0-9.-]+)?(_[A-Za-z0-9.-]+)?")
_MANIFEST_MEDIA_TYPES = ", ".join(
    f"application/vnd.{kind}+json"
    for kind in (
        "oci.image.manifest.v1",
        "oci.image.index.v1",
        "docker.distribution.manifest.v2",
        "docker.distribution.manifest.list.v2",
    )
)
_CHART_MEDIA_TYPES = ("application/vnd.cncf.helm.chart.content.v1.tar+gzip", "application/tar+gzip")
_MAX_DOCUMENT_BYTES = 2**20
_DIGEST = re.compile("sha256:[0-9a-f]{64}")


@dataclass(frozen=True)
class OciReference:
    """The address of a chart or an image in an OCI registry."""

    host: str
    repository: str
    version: str | None
    """A digest or a tag, or None if the reference has neither."""

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse `host/repository`, with an optional tag or digest. Raise FetchError if it is malformed."""
        host, _, rest = text.partition("/")
        match = _REFERENCE.fullmatch(rest) if len(text) <= 1024 else None
        if match is None or not HOST.fullmatch(host):
            raise FetchError("It is not a valid reference. Write it as host/repository:tag.")
        return cls(host.lower(), match["repository"], match["digest"] or match["tag"])

    @classmethod
    def of_image(cls, image: str) -> Self:
        """Parse a container image's name, applying Docker's default registry and `library` namespace."""
        return cls.parse(qualified_name(image))


class _Layer(AliasOnlyModel):
    media_type: str
    digest: str


class _Manifest(AliasOnlyModel):
    layers: tuple[_Layer, ...] = ()


class _Tags(AliasOnlyModel):
    tags: tuple[str, ...] = ()


class _TokenResponse(AliasOnlyModel):
    token: str = ""
    access_token: str = Field("", alias="access_token")


class OciRepository:
    """A client for one repository in an OCI registry.

    It is given a list of `Authorization` header values, and tries each in turn. If access is denied, the error message
    tells the user to check their registry credential. `credential_kind` says which kind of credential that message
    names.
    """

    def __init__(
        self, fetcher: Fetcher, reference: OciReference, authorizations: list[str | None], credential_kind: str
    ) -> None:
        self._fetcher = fetcher
        self._reference = reference
        self._authorizations = authorizations
        self._credential_kind = credential_kind
        host = "registry-1.docker.io" if canonical_registry(reference.host) == "docker.io" else reference.host
        self._base = f"{fetcher.origin_of(host)}/v2/{reference.repository}"

    async def get_manifest(self, version: str) -> bytes:
        """Return the manifest that has this tag or digest. Raise FetchError if it cannot be fetched."""
        # A tag cannot contain a plus sign, so Helm replaces it with an underscore.
        manifest = await self._get(f"manifests/{version.replace('+', '_')}", _MAX_DOCUMENT_BYTES)
        return _verify_digest(manifest, version) if version.startswith("sha256:") else manifest

    async def digest_of(self, tag: str) -> str:
        """Return the digest of the manifest or manifest list that a tag names. Raise FetchError if it is not known.

        This asks with HEAD, which registries do not count against their limits on pulls.
        """
        response = await self._request("HEAD", f"manifests/{tag}", 0)
        host = self._reference.host
        if response.status == 404:
            raise NoSuchManifest(f"{host} has no tag {tag} in {self._reference.repository}.")
        if response.status in DENIED_STATUSES:
            raise FetchError(
                f"{host} answered {response.status}. Check the name, or save a credential with "
                f"`fnplane registry login {host}`."
            )
        if response.status != 200:
            raise status_error(host, response.status, self._credential_kind)
        if _DIGEST.fullmatch(digest := response.headers.get("docker-content-digest", "")):
            return digest
        manifest = await self.get_manifest(tag)  # Some registries send the header only with the manifest, or never.
        self._parse(_Manifest, manifest)
        return _digest(manifest)

    async def pull_chart(self, limit: int) -> bytes:
        """Download the chart's archive and verify its digest.

        The download stops once it exceeds `limit` bytes. The incomplete data is then returned, and the caller must
        reject it by its size.
        """
        manifest = self._parse(_Manifest, await self.get_manifest(self._reference.version or await self._newest_tag()))
        layer = next((candidate for candidate in manifest.layers if candidate.media_type in _CHART_MEDIA_TYPES), None)
        if layer is None or not _DIGEST.fullmatch(layer.digest):
            raise FetchError("It is not a Helm chart. Push one with `helm push`.")
        archive = await self._get(f"blobs/{layer.digest}", limit)
        return archive if len(archive) > limit else _verify_digest(archive, layer.digest)

    async def _newest_tag(self) -> str:
        """Return the tag with the highest semantic version. A release ranks above its pre-releases."""
        tags = self._parse(_Tags, await self._get("tags/list", _MAX_DOCUMENT_BYTES)).tags
        if not (versions := [match for tag in tags if (match := _VERSION.fullmatch(tag))]):
            raise FetchError("It has no tag that is a version. Name its tag, as in :1.0.0.")
        return max(versions, key=lambda version: (*map(int, version.groups()[:3]), not version[4], version[0]))[0]

    async def _get(self, path: str, limit: int) -> bytes:
        response = await self._request("GET", path, limit)
        if response.status != 200:
            raise status_error(self._reference.host, response.status, self._credential_kind)
        return response.body

    async def _request(self, method: str, path: str, limit: int) -> FetchResponse:
        """Send a request with each authorization in turn, and return the first response that is not a denial.

        If all are denied, a 404 is preferred, because it shows that the registry accepted that credential.
        """
        url, accept, denials = f"{self._base}/{path}", {"accept": _MANIFEST_MEDIA_TYPES}, []
        for authorization in self._authorizations:
            response = await self._fetcher.get(url, authorization, limit, accept, method)
            if response.status == 401 and (token := await self._fetch_token(response, authorization)):
                response = await self._fetcher.get(url, f"Bearer {token}", limit, accept, method)
            if response.status not in DENIED_STATUSES:
                return response
            denials.append(response)
        return next((denial for denial in denials if denial.status == 404), denials[-1])

    async def _fetch_token(self, unauthorized: FetchResponse, authorization: str | None) -> str | None:
        """Get a bearer token for a registry that has responded with 401. Return None or "" if none is granted.

        The token is requested from the URL in that response's `WWW-Authenticate` header.
        """
        scheme, _, rest = unauthorized.headers.get("www-authenticate", "").partition(" ")
        if scheme.lower() != "bearer":
            return None
        try:
            challenge = parse_keqv_list(parse_http_list(rest))
            params = {"service": challenge.get("service", ""), "scope": f"repository:{self._reference.repository}:pull"}
            realm = httpx.URL(challenge["realm"]).copy_merge_params(params)
        except (ValueError, LookupError, httpx.InvalidURL):
            raise self._not_a_registry() from None
        response = await self._fetcher.get(realm, authorization, _MAX_DOCUMENT_BYTES)
        if is_outage(response.status):
            raise status_error(self._reference.host, response.status, self._credential_kind)
        token_response = self._parse(_TokenResponse, response.body) if response.status == 200 else _TokenResponse()
        return token_response.token or token_response.access_token

    def _parse(self, model: type[S], body: bytes) -> S:
        try:
            return model.model_validate_json(body)
        except ValidationError:
            raise self._not_a_registry() from None

    def _not_a_registry(self) -> FetchError:
        return FetchError(f"{self._reference.host} does not answer as an OCI registry does. Check the address.")


def _digest(content: bytes) -> str:
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


def _verify_digest(content: bytes, digest: str) -> bytes:
    if _digest(content) != digest:
        raise FetchError(f"Its content does not match its digest, {digest}. Push it again.")
    return content
