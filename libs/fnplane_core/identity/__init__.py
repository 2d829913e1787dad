"""Who a caller is, and what they may do."""

from fnplane_core.identity.principal import ADMIN_CLIENT, DEFAULT_ACCOUNT, AccountId, Principal, Resource
from fnplane_core.identity.scopes import Scope

__all__ = ["ADMIN_CLIENT", "DEFAULT_ACCOUNT", "AccountId", "Principal", "Resource", "Scope"]
