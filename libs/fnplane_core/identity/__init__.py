"""Authentication and authorization: who a caller is, and what the caller may do."""

from fnplane_core.identity.principal import Principal

__all__ = ["Principal"]
