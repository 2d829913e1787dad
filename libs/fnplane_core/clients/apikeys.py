"""The client of `apikeys`, which checks API keys, issues tokens and signs assertions."""

from joserfc.jwk import KeySet
from pydantic import SecretStr

from fnplane_contracts.accounts import AccountState
from fnplane_contracts.apikeys import (
    ASSERTION_SECONDS,
    AccessToken,
    AdminToken,
    KeyEvaluationInput,
    KeyEvaluationRequest,
    KeyEvaluationResponse,
    KeyEvaluationResult,
    KeyReference,
    NotarizeRequest,
    NotarizeResponse,
)
from fnplane_contracts.assertions import TokenGrant
from fnplane_contracts.base import ApiModel
from fnplane_contracts.scopes import KEY_SCOPES
from fnplane_core.clients.base import ServiceClient, unavailable_if_too_old
from fnplane_core.identity.principal import Principal
from fnplane_core.identity.tokens import parse_key_set


class ApiKeysClient(ServiceClient):
    """The client of `apikeys`, the service that checks API keys and issues tokens. It implements `ApiKeyChecker`."""

    service = "apikeys"

    async def signing_keys(self) -> KeySet:
        return parse_key_set((await self._send("GET", "/.well-known/jwks.json")).content)

    async def service_token(self, client_id: str, secret: SecretStr) -> TokenGrant:
        """Exchange a service's client secret for an access token."""
        form, credentials = {"grant_type": "client_credentials"}, (client_id, secret.get_secret_value())
        granted = await self._request_model(AccessToken, "POST", "/v1/oauth/token", data=form, auth=credentials)
        return TokenGrant(token=granted.access_token, seconds=granted.expires_in)

    async def admin_token(self) -> str:
        """Obtain a new admin token.

        This client must have been created with the installation's bootstrap secret as its credential.
        """
        return (await self._request_model(AdminToken, "POST", "/v1/admin/keys")).value

    async def principal_of_key(self, key: str, namespace: str) -> Principal | None:
        path = f"/v1/namespaces/{namespace}/evaluations/apikey.allow"
        body = KeyEvaluationRequest(input=KeyEvaluationInput(api_key=key))
        response = await self._request_model(KeyEvaluationResponse, "POST", path, body)
        return _principal_from(response.result)

    async def principal_of_key_reference(
        self, account: str, owner_id: str, reference: str, namespace: str
    ) -> Principal | None:
        key_reference = KeyReference(account=account, owner_id=owner_id, reference=reference)
        with unavailable_if_too_old("The apikeys service is too old to check a key by its reference."):
            return _principal_from(
                await self._request_model(
                    KeyEvaluationResult, "POST", f"/internal/v1/namespaces/{namespace}/evaluations", key_reference
                )
            )

    async def set_account_state(self, account: str, state: AccountState) -> None:
        """Tell the `apikeys` service that an account was deleted, or that its id now belongs to a new account.

        In the first case, `apikeys` revokes the account's API keys and refuses to create more under that id. In the
        second case, it allows keys to be created under that id again.
        """
        with unavailable_if_too_old("The apikeys service is too old to revoke an account's keys."):
            await self._send("PUT", f"/internal/v1/accounts/{account}", state)

    async def notarize(self, audience: str, data: ApiModel, seconds: int = ASSERTION_SECONDS) -> TokenGrant:
        """Ask `apikeys` to sign an assertion: a token that contains `data` and is valid for `seconds`.

        `audience` names the service that is meant to accept the assertion.
        """
        body = NotarizeRequest(audience_service_ids=[audience], data=data.model_dump(mode="json"), seconds=seconds)
        response = await self._request_model(NotarizeResponse, "POST", "/sign", body)
        return TokenGrant(token=response.assertion, seconds=seconds)


def _principal_from(result: KeyEvaluationResult) -> Principal | None:
    if not (result.allowed and result.owner_id and result.nca_id and result.policy and result.expires_at):
        return None
    return Principal(
        subject=result.owner_id,
        account=result.nca_id,
        scopes=KEY_SCOPES.intersection(result.policy.scopes),
        expires_at=result.expires_at.timestamp(),
        resources=frozenset((resource.type, resource.id.lower()) for resource in result.policy.resources),
        generation=result.generation or 0,
    )
