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
    """Check whether an API key, identified by a hash instead of its value, is still enabled, and get its permissions.

    Services use this for a short-lived token or an asset link, which must stop working when the key that requested it
    does. The key's expiry time is returned but not checked.
    """
    return await keys.evaluate_reference(body, model.audience_of(namespace))


@routes.put("/accounts/{account}", dependencies=[requires(Scope.REVOKE_KEYS)], status_code=204)
async def set_account_state(account: AccountId, body: AccountState, keys: KeyServiceDep) -> None:
    """Record that an account was deleted, or that a new account has taken its id.

    This revokes the API keys of every deleted account that had the id.
    """
    await keys.set_account_state(account, body)
