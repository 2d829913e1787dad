"""The settings of the `autoscaler` service."""

from pathlib import Path
from typing import Annotated, Literal, Self

import httpx2 as httpx
from pydantic import AfterValidator, Field, SecretStr, model_validator

from fnplane_contracts.hosts import is_exposed
from fnplane_core.service import ServiceSettings


def _check_http_url(text: str) -> str:
    try:
        url = httpx.URL(text)
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host or url.userinfo or url.fragment:
        raise ValueError("must look like https://HOST[:PORT][/PATH]")
    return text


Url = Annotated[str, AfterValidator(_check_http_url)]
LabelName = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]


class Settings(ServiceSettings):
    scaling_step_seconds: float = Field(15, ge=0.1, le=3600)
    """The seconds between scaling decisions, for deployments that have an `autoscalingConfiguration`."""
    scaling_sample_seconds: float = Field(60, ge=1, le=600)
    """Each utilisation sample averages this many seconds' load."""

    timeseries_db_url: Url | None = None
    """The URL, without `/api/v1`, of a Prometheus-compatible server that scrapes `invocation`.

    If set, functions' load is read there. Cold starts are still triggered over the bus.
    """
    timeseries_db_poll_seconds: float = Field(5, ge=0.1, le=600)
    """The seconds between queries to the PromQL store. One query covers all functions."""
    timeseries_db_window_seconds: int = Field(60, ge=1, le=3600)
    """The seconds over which PromQL averages load and call rates. Make it at least three scrape intervals."""
    timeseries_db_labels: dict[LabelName, str] = Field(default_factory=dict)
    """Labels that select this control plane's series in a shared PromQL store. JSON, like `{"environment": "prod"}`."""
    timeseries_db_auth_mode: Literal["none", "token", "mtls"] = "none"
    """How to authenticate to the PromQL store: `none`, `token` or `mtls`."""
    timeseries_db_authn_url: Url | None = None
    """The URL for the PromQL store's `token` authentication.

    A basic-authenticated GET must return `token` and `expires_in`. Tokens are renewed 3 minutes before expiry (halfway,
    if short-lived), and after a 401 or 403.
    """
    timeseries_db_username: str | None = None
    """The user name for the PromQL store's `token` authentication."""
    timeseries_db_password: SecretStr | None = None
    """The password for obtaining the PromQL store's tokens."""
    timeseries_db_client_certificate_path: Path | None = None
    """For `mtls`: the client certificate's PEM file. It is read again after a failed connection."""
    timeseries_db_client_private_key_path: Path | None = None
    """The unencrypted PEM private key file for `mtls` authentication to the PromQL store.

    Reread after a failed connection.
    """
    timeseries_db_client_certificate_pem_b64: SecretStr | None = None
    """The PromQL client's `mtls` certificate as base64-encoded PEM, instead of a file."""
    timeseries_db_client_private_key_pem_b64: SecretStr | None = None
    """For `mtls`: the client's private key as base64-encoded PEM, instead of a file."""
    timeseries_db_ca_file: Path | None = None
    """A PEM file of certificate authorities for the PromQL store and its token service.

    By default, the system's are trusted.
    """

    @model_validator(mode="after")
    def _check_authentication(self) -> Self:
        mode = self.timeseries_db_auth_mode
        if mode == "token":
            self._require("url", "authn_url", "username", "password")
            for name in ("url", "authn_url"):
                if is_exposed(getattr(self, f"timeseries_db_{name}")) and not self.allow_plaintext:
                    raise ValueError(
                        f"{_variable_name(name)}: credentials would cross the network in clear. "
                        "Use TLS, or --allow-plaintext."
                    )
        if mode == "mtls":
            form = "pem_b64" if self.timeseries_db_client_certificate_pem_b64 else "path"
            self._require("url", f"client_certificate_{form}", f"client_private_key_{form}")
            url = httpx.URL(self.timeseries_db_url or "")
            if url.scheme != "https" or url.raw_path != b"/":
                raise ValueError(f"{_variable_name('url')}: with mtls it must look like https://HOST[:PORT]")
        return self

    def _require(self, *names: str) -> None:
        for name in names:
            if getattr(self, f"timeseries_db_{name}") is None:
                raise ValueError(f"{_variable_name(name)}: the auth mode {self.timeseries_db_auth_mode} needs it")


def _variable_name(name: str) -> str:
    return f"FNPLANE_TIMESERIES_DB_{name.upper()}"
