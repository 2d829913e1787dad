"""The API key routes that only fnplane's other services call."""

from fnplane_apikeys.keys import model
from fnplane_apikeys.keys.routes import KeyServiceDep, Namespace
from fnplane_contracts.accounts import AccountId, AccountState
from fnplane_contracts.apikeys import KeyEvaluationResult, KeyReference
from fnplane_contracts.scopes import Scope
from fnplane_core.service import requires, router

routes = router("/internal/v1")


@routes.post("/namespaces/{namespace}/evaluations", dependencies=[requires(Scope.CHECK_KEYS)])
async def evaluate_key_reference(namespace: Namespace, body: KeyReference, keys: KeyServiceDep) -> KeyEvaluationResult:
    """Check whether the API key behind a delegated token or a signed link is still enabled, and get its policy.

    The key's expiry is returned but not checked.
    """
    return await keys.evaluate_reference(body, model.audience_of(namespace))


@routes.put("/accounts/{account}", dependencies=[requires(Scope.REVOKE_KEYS)], status_code=204)
async def set_account_state(account: AccountId, body: AccountState, keys: KeyServiceDep) -> None:
    """Record that an account was deleted or created again, and revoke the API keys that it had before."""
    await keys.set_account_state(account, body)
