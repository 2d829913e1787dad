"""Fetches a chart's archive, and checks that its images can be pulled."""

import asyncio
from collections.abc import Iterable

import httpx

from fnplane_core.clients.reval import Question
from fnplane_reval.faults import BadChart
from fnplane_reval.oci import HOST, Reference, Repository
from fnplane_reval.web import REFUSED, Unfetched, Web, logins_at, refusal

_FETCH_SECONDS = 45
_IMAGES_AT_ONCE = 5


async def fetch_chart(web: Web, question: Question, limit: int) -> bytes:
    """Download a chart of at most `limit` bytes over HTTPS or from an OCI registry, or raise InvalidChart."""
    url = _address(question.helm_chart)
    host = url.netloc.decode()
    logins = logins_at(host, question.helm_registry_auth_config, question.api_key)
    try:
        async with asyncio.timeout(_FETCH_SECONDS):
            if url.scheme == "oci":
                reference = Reference.parse(question.helm_chart.partition("://")[2])
                archive = await Repository(web, reference, logins, "HELM").chart(limit)
            else:
                archive = await _download(web, url, logins, limit)
    except Unfetched as error:
        raise BadChart(f"helmChart cannot be fetched: {error}") from None
    except TimeoutError:
        raise BadChart(f"helmChart: {host} did not send it in {_FETCH_SECONDS} s. Try again later.") from None
    if len(archive) > limit:
        raise BadChart(f"helmChart: the archive is over {limit} bytes (FNPLANE_MAX_CHART_BYTES). Make it smaller.")
    return archive


async def missing_images(web: Web, question: Question, images: Iterable[str]) -> dict[str, str]:
    """Return the images that cannot be pulled, each mapped to the reason."""
    missing, slots = {}, asyncio.Semaphore(_IMAGES_AT_ONCE)

    async def check(image: str) -> None:
        try:
            reference = Reference.of_image(image)
            logins = logins_at(reference.host, question.image_registry_auth_config, question.api_key)
            async with slots, asyncio.timeout(_FETCH_SECONDS):
                await Repository(web, reference, logins, "CONTAINER").manifest(reference.version or "latest")
        except (Unfetched, TimeoutError) as error:
            missing[image] = str(error) or "Its registry is too slow. Try again later."

    async with asyncio.TaskGroup() as checks:
        for image in set(images):
            checks.create_task(check(image))
    return missing


def _address(given: str) -> httpx.URL:
    try:
        url = httpx.URL(given)
    except (httpx.InvalidURL, UnicodeError):
        url = httpx.URL()
    if url.scheme not in ("https", "oci") or not HOST.fullmatch(url.netloc.decode()):
        raise BadChart("helmChart must begin with https:// or oci:// and a host.")
    if url.userinfo:
        raise BadChart("helmChart must not hold a password. Add a HELM registry credential for its host.")
    return url


async def _download(web: Web, url: httpx.URL, logins: list[str | None], limit: int) -> bytes:
    """Download a URL, trying each Authorization value until one is accepted."""
    for login in logins:
        answer = await web.get(url, login, limit)
        if answer.status == 200:
            return answer.body
        if answer.status not in REFUSED:
            break
    raise refusal(url.netloc.decode(), answer.status, "HELM")
