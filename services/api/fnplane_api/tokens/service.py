"""Issues delegated tokens: short-lived tokens that can call only the functions that they name.

The tokens are not stored. Each token identifies the credential that requested it, and stops working when that
credential stops working.
"""

from fnplane_api.functions.service import FunctionService
from fnplane_contracts.assertions import Delegation, IntendedFunction, TokenGrant
from fnplane_core.clients.apikeys import ApiKeysClient
from fnplane_core.clock import Clock
from fnplane_core.identity import Principal
from fnplane_core.identity.delegation import AUDIENCE


class DelegatedTokens:
    """Issues tokens that can call only the requested functions.

    It checks that the requester may call those functions, and then asks the `apikeys` service to sign the token.
    """

    def __init__(self, functions: FunctionService, notary: ApiKeysClient, clock: Clock) -> None:
        self._functions = functions
        self._notary = notary
        self._clock = clock

    async def issue(
        self, caller: Principal, client_id: str, intended: list[IntendedFunction], seconds: int
    ) -> TokenGrant:
        for target in intended:
            version, *_ = await self._functions.usable_versions(caller, target.function_id, target.function_version_id)
            caller.require_covers(
                target.function_id, target.function_version_id, shared=version.account != caller.account
            )
        now = int(self._clock().timestamp())
        delegation = Delegation(
            nca_id=caller.account,
            subject=caller.subject,
            client_id=client_id,
            intended_functions=intended,
            expires_at=int(min(now + seconds, caller.expires_at)),
            generation=caller.generation,
            key=caller.key,
            issuer=caller.issuer,
        )
        return await self._notary.notarize(AUDIENCE, delegation, max(1, delegation.expires_at - now))
