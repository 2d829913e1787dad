"""Authentication and authorization: who a caller is, and what the caller may do."""

from fnplane_core.identity.principal import ADMIN_CLIENT, DEFAULT_ACCOUNT, AccountId, Principal, Resource
from fnplane_core.identity.scopes import Scope

__all__ = ["ADMIN_CLIENT", "DEFAULT_ACCOUNT", "AccountId", "Principal", "Resource", "Scope"]
