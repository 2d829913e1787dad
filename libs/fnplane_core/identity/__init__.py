"""Authentication and authorization: who a caller is, and what the caller may do."""

from fnplane_contracts.accounts import ADMIN_CLIENT, DEFAULT_ACCOUNT, AccountId
from fnplane_contracts.apikeys import KeyResource
from fnplane_contracts.scopes import Scope
from fnplane_core.identity.principal import Principal

__all__ = ["ADMIN_CLIENT", "DEFAULT_ACCOUNT", "AccountId", "KeyResource", "Principal", "Scope"]
