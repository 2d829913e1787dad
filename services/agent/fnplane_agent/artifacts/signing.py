"""AWS Signature Version 4, for requests to S3 that have no body."""

import hashlib
import hmac
from datetime import datetime
from urllib.parse import quote

import httpx2 as httpx

_ALGORITHM = "AWS4-HMAC-SHA256"
_EMPTY_BODY_HASH = hashlib.sha256(b"").hexdigest()


def sign(request: httpx.Request, key_id: str, secret: str, region: str, now: datetime) -> None:
    """Add the date and authorization headers to an S3 request."""
    headers, time = request.headers, f"{now:%Y%m%dT%H%M%SZ}"
    headers.update({"x-amz-date": time, "x-amz-content-sha256": _EMPTY_BODY_HASH})
    names = sorted(name for name in headers if name in ("host", "range") or name.startswith("x-amz-"))
    query = sorted((quote(name, safe=""), quote(value, safe="")) for name, value in request.url.params.multi_items())
    canonical = [
        request.method,
        quote(request.url.path),
        "&".join(f"{name}={value}" for name, value in query),
        "".join(f"{name}:{headers[name]}\n" for name in names),
        ";".join(names),
        _EMPTY_BODY_HASH,
    ]
    scope = [time[:8], region, "s3", "aws4_request"]
    string_to_sign = [_ALGORITHM, time, "/".join(scope), hashlib.sha256("\n".join(canonical).encode()).hexdigest()]
    signature = f"AWS4{secret}".encode()
    for part in (*scope, "\n".join(string_to_sign)):
        signature = hmac.digest(signature, part.encode(), "sha256")
    signed = f"SignedHeaders={';'.join(names)},Signature={signature.hex()}"
    headers["authorization"] = f"{_ALGORITHM} Credential={key_id}/{'/'.join(scope)},{signed}"
