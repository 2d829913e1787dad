"""Checks of assets, telemetry and logs that must pass for any container, in an engine or in a pod."""

import json
from pathlib import PurePosixPath

from tests.e2e.plane import ok
from tests.waiting import until

ROOT = PurePosixPath("/var/inf/inputAssets")


def check_assets(function):
    """Check that a call can read its asset, and that the asset is then removed.

    `function` must run the stand-in image.
    """
    plane = function.plane
    asset = ok(plane.http.post("/v2/nvcf/assets", json={"contentType": "text/plain", "description": "a note"}))
    ok(plane.anonymous.put(asset["uploadUrl"], content=b"the content"))

    def call(**options):
        headers = {"nvcf-input-asset-references": asset["assetId"], "x-options": json.dumps(options)}
        return ok(function.pexec(headers=headers))

    seen = call(do="inspect")["headers"]
    assert seen["nvcf-asset-dir"] == str(ROOT / seen["nvcf-reqid"])
    assert seen["nvcf-function-asset-ids"] == asset["assetId"]
    assert call(do="shell", command=f"cat {ROOT}/$(basename $PWD)/{asset['assetId']}")["output"] == "the content"
    until(lambda: ok(function.call("/shell", params={"command": f"ls {ROOT}"})) == {"code": 0, "output": ""})
