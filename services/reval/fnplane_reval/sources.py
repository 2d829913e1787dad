"""Fetches a chart's archive, and checks that its images can be pulled."""

import asyncio
from collections.abc import Iterable

import httpx2 as httpx

from fnplane_contracts.chart_validation import ChartValidationRequest
from fnplane_reval.errors import FetchError, InvalidChart
from fnplane_reval.fetcher import DENIED_STATUSES, Fetcher, authorizations_for, status_error
from fnplane_reval.oci import HOST, OciReference, OciRepository

_FETCH_TIMEOUT_SECONDS = 45
_MAX_CONCURRENT_IMAGE_CHECKS = 5


async def fetch_chart(fetcher: Fetcher, request: ChartValidationRequest, limit: int) -> bytes:
    """Download a chart of at most `limit` bytes over HTTPS or from an OCI registry, or raise InvalidChart."""
    url = _parse_chart_url(request.helm_chart)
    host = url.netloc.decode()
    authorizations = authorizations_for(host, request.helm_registry_auth_config, request.api_key)
    try:
        async with asyncio.timeout(_FETCH_TIMEOUT_SECONDS):
            if url.scheme == "oci":
                reference = OciReference.parse(request.helm_chart.partition("://")[2])
                archive = await OciRepository(fetcher, reference, authorizations, "HELM").pull_chart(limit)
            else:
                archive = await _download(fetcher, url, authorizations, limit)
    except FetchError as error:
        raise InvalidChart(f"helmChart cannot be fetched: {error}") from None
    except TimeoutError:
        raise InvalidChart(
            f"helmChart: {host} did not send it in {_FETCH_TIMEOUT_SECONDS} s. Try again later."
        ) from None
    if len(archive) > limit:
        raise InvalidChart(f"helmChart: the archive is over {limit} bytes (FNPLANE_MAX_CHART_BYTES). Make it smaller.")
    return archive


async def missing_images(fetcher: Fetcher, request: ChartValidationRequest, images: Iterable[str]) -> dict[str, str]:
    """Return the images that cannot be pulled, each mapped to the reason."""
    missing, slots = {}, asyncio.Semaphore(_MAX_CONCURRENT_IMAGE_CHECKS)

    async def check(image: str) -> None:
        try:
            reference = OciReference.of_image(image)
            authorizations = authorizations_for(reference.host, request.image_registry_auth_config, request.api_key)
            async with slots, asyncio.timeout(_FETCH_TIMEOUT_SECONDS):
                await OciRepository(fetcher, reference, authorizations, "CONTAINER").get_manifest(
                    reference.version or "latest"
                )
        except (FetchError, TimeoutError) as error:
            missing[image] = str(error) or "Its registry is too slow. Try again later."

    async with asyncio.TaskGroup() as checks:
        for image in set(images):
            checks.create_task(check(image))
    return missing


def _parse_chart_url(text: str) -> httpx.URL:
    try:
        url = httpx.URL(text)
    except (httpx.InvalidURL, UnicodeError):
        url = httpx.URL()
    if url.scheme not in ("https", "oci") or not HOST.fullmatch(url.netloc.decode()):
        raise InvalidChart("helmChart must begin with https:// or oci:// and a host.")
    if url.userinfo:
        raise InvalidChart("helmChart must not hold a password. Add a HELM registry credential for its host.")
    return url


async def _download(fetcher: Fetcher, url: httpx.URL, authorizations: list[str | None], limit: int) -> bytes:
    """Download a URL, trying each Authorization value until one is accepted."""
    for authorization in authorizations:
        response = await fetcher.get(url, authorization, limit)
        if response.status == 200:
            return response.body
        if response.status not in DENIED_STATUSES:
            break
    raise status_error(url.netloc.decode(), response.status, "HELM")
