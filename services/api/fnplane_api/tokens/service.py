"""Issues delegated tokens.

Tokens are not stored. Each one names the credential that requested it, and stops working when that credential does.
"""

from fnplane_api.functions.service import Functions
from fnplane_core.clients.apikeys import ApiKeysClient
from fnplane_core.clients.credentials import Grant
from fnplane_core.clock import Clock
from fnplane_core.identity import Principal
from fnplane_core.identity.delegation import AUDIENCE, Delegation, IntendedFunction

_SECONDS = 600


class DelegatedTokens:
    def __init__(self, functions: Functions, notary: ApiKeysClient, clock: Clock) -> None:
        self._functions = functions
        self._notary = notary
        self._clock = clock

    async def issue(self, caller: Principal, client_id: str, intended: list[IntendedFunction]) -> Grant:
        for each in intended:
            version, *_ = await self._functions.usable(caller, each.function_id, each.function_version_id)
            caller.require_cover(each.function_id, each.function_version_id, shared=version.account != caller.account)
        now = int(self._clock().timestamp())
        delegation = Delegation(
            nca_id=caller.account,
            subject=caller.subject,
            client_id=client_id,
            intended_functions=intended,
            expires_at=int(min(now + _SECONDS, caller.expires_at)),
            generation=caller.generation,
            key=caller.key,
            issuer=caller.issuer,
        )
        return await self._notary.notarize(AUDIENCE, delegation, max(1, delegation.expires_at - now))
