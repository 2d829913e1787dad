from pathlib import Path
from typing import Annotated, Literal, Self

import httpx
from pydantic import AfterValidator, Field, SecretStr, model_validator

from fnplane_core.hosts import is_exposed
from fnplane_core.service import ServiceSettings


def _http_url(text: str) -> str:
    try:
        url = httpx.URL(text)
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host or url.userinfo or url.fragment:
        raise ValueError("must look like https://HOST[:PORT][/PATH]")
    return text


Url = Annotated[str, AfterValidator(_http_url)]
LabelName = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]


class Settings(ServiceSettings):
    scaling_step_seconds: float = Field(15, ge=0.1, le=3600)
    scaling_sample_seconds: float = Field(60, ge=1, le=600)

    timeseries_db_url: Url | None = None
    timeseries_db_poll_seconds: float = Field(5, ge=0.1, le=600)
    timeseries_db_window_seconds: int = Field(60, ge=1, le=3600)
    timeseries_db_labels: dict[LabelName, str] = Field(default_factory=dict)
    timeseries_db_auth_mode: Literal["none", "token", "mtls"] = "none"
    timeseries_db_authn_url: Url | None = None
    timeseries_db_username: str | None = None
    timeseries_db_password: SecretStr | None = None
    timeseries_db_client_certificate_path: Path | None = None
    timeseries_db_client_private_key_path: Path | None = None
    timeseries_db_client_certificate_pem_b64: SecretStr | None = None
    timeseries_db_client_private_key_pem_b64: SecretStr | None = None
    timeseries_db_ca_file: Path | None = None

    @model_validator(mode="after")
    def _can_log_in(self) -> Self:
        mode = self.timeseries_db_auth_mode
        if mode == "token":
            self._require("url", "authn_url", "username", "password")
            for name in ("url", "authn_url"):
                if is_exposed(getattr(self, f"timeseries_db_{name}")) and not self.allow_plaintext:
                    raise ValueError(
                        f"{_variable(name)}: credentials would cross the network in clear. "
                        "Use TLS, or --allow-plaintext."
                    )
        if mode == "mtls":
            form = "pem_b64" if self.timeseries_db_client_certificate_pem_b64 else "path"
            self._require("url", f"client_certificate_{form}", f"client_private_key_{form}")
            url = httpx.URL(self.timeseries_db_url or "")
            if url.scheme != "https" or url.raw_path != b"/":
                raise ValueError(f"{_variable('url')}: with mtls it must look like https://HOST[:PORT]")
        return self

    def _require(self, *names: str) -> None:
        for name in names:
            if getattr(self, f"timeseries_db_{name}") is None:
                raise ValueError(f"{_variable(name)}: the auth mode {self.timeseries_db_auth_mode} needs it")


def _variable(name: str) -> str:
    return f"FNPLANE_TIMESERIES_DB_{name.upper()}"
