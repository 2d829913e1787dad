"""Apart from the app, so that `up` can check them without loading the console."""

from typing import Annotated, Self

from pydantic import Field, SecretStr, model_validator

from fnplane_core.hosts import is_exposed
from fnplane_core.service import ServiceSettings


class Settings(ServiceSettings):
    session_secret: Annotated[SecretStr, Field(min_length=16)]
    open_admin: bool = False
    public_url: str | None = Field(None, pattern=r"^https?://[^/\s]+$")
    oidc_issuer: str | None = Field(None, pattern=r"^https?://\S+$")
    oidc_client_id: str | None = None
    oidc_client_secret: SecretStr | None = None
    oidc_scopes: str = "openid profile email"

    @model_validator(mode="after")
    def _has_a_whole_provider(self) -> Self:
        if bool(self.oidc_issuer) != bool(self.oidc_client_id):
            raise ValueError("FNPLANE_OIDC_ISSUER and FNPLANE_OIDC_CLIENT_ID go together.")
        if self.oidc_issuer and is_exposed(self.oidc_issuer) and not self.allow_plaintext:
            raise ValueError("FNPLANE_OIDC_ISSUER: must be an https URL, unless plain text is allowed.")
        return self
