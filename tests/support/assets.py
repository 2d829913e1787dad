"""Helpers that create assets and get their download links."""

from tests.support.plane import ok

ASSETS = "/v2/nvcf/assets"


def create_asset(plane, content=None, headers=None):
    """Create an asset, upload `content` unless it is None, and return the asset's JSON."""
    asset = ok(plane.http.post(ASSETS, json={"contentType": "text/html", "description": "a page"}, headers=headers))
    if content is not None:
        ok(plane.anonymous.put(asset["uploadUrl"], content=content))
    return asset


def download_url(plane, asset):
    return ok(plane.http.get(f"{ASSETS}/{asset['assetId']}/content-redirect"))["presignedUrl"]
