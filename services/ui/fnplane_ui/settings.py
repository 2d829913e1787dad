"""The console's settings.

They have their own module, so that `fnplane up` can validate them without importing the console's app.
"""

from typing import Annotated, Self

from pydantic import Field, SecretStr, model_validator

from fnplane_contracts.hosts import is_exposed
from fnplane_core.service import ServiceSettings


class Settings(ServiceSettings):
    """The settings of the console's sessions and single sign-on."""

    session_secret: Annotated[SecretStr, Field(min_length=16)]
    """The secret that encrypts session cookies: at least 16 characters, and the same on every replica.

    Changing it signs everyone out. `fnplane generate-secrets` creates one, and `fnplane up` always uses the file
    `session-secret` in its data directory.
    """
    open_admin: bool = False
    """Whether the console offers to sign in as an admin with one click. `apikeys` must allow open admin too."""
    public_url: str | None = Field(None, pattern=r"^https?://[^/\s]+$")
    """The console's origin as browsers see it, if behind a proxy.

    By default, the origin is taken from each request.
    """
    oidc_issuer: str | None = Field(None, pattern=r"^https?://\S+$")
    """The OpenID Connect provider's issuer URL for single sign-on.

    It must be https or loopback unless plaintext is allowed.
    """
    oidc_client_id: str | None = None
    """The console's client id at the OpenID Connect provider. Required for single sign-on."""
    oidc_client_secret: SecretStr | None = None
    """The console's client secret at the OpenID Connect provider. Omit it for a public client."""
    oidc_scopes: str = "openid profile email"
    """The scopes that are requested from the provider.

    Some providers issue a refresh token only with `offline_access`.
    """

    @model_validator(mode="after")
    def _check_oidc(self) -> Self:
        if bool(self.oidc_issuer) != bool(self.oidc_client_id):
            raise ValueError("FNPLANE_OIDC_ISSUER and FNPLANE_OIDC_CLIENT_ID go together.")
        if self.oidc_issuer and is_exposed(self.oidc_issuer) and not self.allow_plaintext:
            raise ValueError("FNPLANE_OIDC_ISSUER: must be an https URL, unless plain text is allowed.")
        return self
