"""A client for a PromQL store, such as Prometheus or VictoriaMetrics."""

import asyncio
import ssl
import time
from base64 import b64decode
from contextlib import suppress
from math import isfinite
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

import httpx2 as httpx
from cryptography import x509
from pydantic import BaseModel, Field, ValidationError

from fnplane_autoscaler.settings import Settings
from fnplane_contracts.errors import Misconfigured, Unavailable
from fnplane_core.clock import utc_now

_TIMEOUT_SECONDS = 30
_RENEW_EARLY_SECONDS = 180


class Series(BaseModel):
    """One time series in a query's result."""

    metric: dict[str, str]
    values: list[tuple[float, str]] = Field(min_length=1)

    @property
    def latest(self) -> float:
        """The newest sample's value. A value that is negative, infinite or not a number is returned as 0."""
        with suppress(ValueError):
            if isfinite(value := float(self.values[-1][1])):
                return max(0.0, value)
        return 0.0


class _Matrix(BaseModel):
    result: list[Series]


class _QueryResponse(BaseModel):
    status: Literal["success"]
    data: _Matrix


class _TokenResponse(BaseModel):
    # Must be a valid header value, or httpx would leak it in an error.
    token: str = Field(pattern=r"^[!-~]([ -~]*[!-~])?$")
    expires_in: float


class TimeseriesClient:
    """Sends PromQL queries, authenticating with a token or a client certificate if one is configured."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._mode = settings.timeseries_db_auth_mode
        try:
            self._tls = ssl.create_default_context(cafile=settings.timeseries_db_ca_file)
        except OSError as error:
            raise Misconfigured(f"FNPLANE_TIMESERIES_DB_CA_FILE: it cannot be used: {error.strerror}.") from None
        self._load_certificate()
        self._http = httpx.AsyncClient(
            base_url=settings.timeseries_db_url or "", verify=self._tls, timeout=None, trust_env=False
        )
        self._token = ""
        self._renew_at = 0.0

    async def close(self) -> None:
        await self._http.aclose()

    async def query(self, promql: str) -> list[Series]:
        """Run a PromQL query for the present moment and return its series, or raise Unavailable.

        Raise Misconfigured instead if the connection fails and the client certificate is no longer usable.

        The query is sent as a range query that starts and ends now. NVCF's proxy, which is used with token
        authentication, does not serve instant queries.
        """
        path = "/v1/query_range" if self._mode == "token" else "/api/v1/query_range"
        try:
            async with asyncio.timeout(_TIMEOUT_SECONDS):
                headers = {"authorizationToken": await self._current_token()} if self._mode == "token" else {}
                now = round(time.time(), 3)
                params = {"query": promql, "start": str(now), "end": str(now), "step": "60"}
                response = await self._http.get(path, params=params, headers=headers)
            if response.status_code in (401, 403):
                self._renew_at = 0.0
            return _QueryResponse.model_validate_json(response.raise_for_status().content).data.result
        except httpx.HTTPStatusError as error:
            raise Unavailable(f"{error.request.url.host} responded with status {error.response.status_code}.") from None
        except ValidationError:
            raise Unavailable("The PromQL store or its token service sent a malformed response.") from None
        except (httpx.HTTPError, OSError) as error:
            self._load_certificate()  # The certificate may have expired, and been renewed on disk since.
            raise Unavailable(f"The PromQL store does not answer: {str(error) or type(error).__name__}.") from error

    async def _current_token(self) -> str:
        if (now := time.monotonic()) >= self._renew_at:
            settings = self._settings
            assert settings.timeseries_db_authn_url
            assert settings.timeseries_db_password
            credentials = (settings.timeseries_db_username or "", settings.timeseries_db_password.get_secret_value())
            response = await self._http.get(settings.timeseries_db_authn_url, auth=credentials)
            grant = _TokenResponse.model_validate_json(response.raise_for_status().content)
            self._token = grant.token
            self._renew_at = now + max(grant.expires_in - _RENEW_EARLY_SECONDS, grant.expires_in / 2)
        return self._token

    def _load_certificate(self) -> None:
        """In `mtls` mode, load the client certificate into the TLS context. Raise Misconfigured if it is unusable."""
        if self._mode != "mtls":
            return
        try:
            certificate, key = _read_certificate_and_key(self._settings)
            leaf = x509.load_pem_x509_certificate(certificate)
            with TemporaryDirectory() as directory:  # The ssl module can load a key only from a file.
                pair = Path(directory, "pair.pem")
                pair.write_bytes(certificate + b"\n" + key)
                self._tls.load_cert_chain(pair, password="")
        except (ssl.SSLError, ValueError):
            problem = "they are not a certificate and its unencrypted key"
        except OSError as error:
            problem = f"{error.filename}: {error.strerror}"
        else:
            if leaf.not_valid_before_utc <= utc_now() <= leaf.not_valid_after_utc:
                return
            problem = "the certificate has expired, or is not valid yet"
        raise Misconfigured(f"FNPLANE_TIMESERIES_DB_CLIENT_CERTIFICATE_* and _PRIVATE_KEY_* cannot be used: {problem}.")


def _read_certificate_and_key(settings: Settings) -> tuple[bytes, bytes]:
    certificate = settings.timeseries_db_client_certificate_pem_b64
    if certificate and (key := settings.timeseries_db_client_private_key_pem_b64):
        return b64decode(certificate.get_secret_value()), b64decode(key.get_secret_value())
    certificate_path = settings.timeseries_db_client_certificate_path
    key_path = settings.timeseries_db_client_private_key_path
    assert certificate_path
    assert key_path
    return certificate_path.read_bytes(), key_path.read_bytes()
