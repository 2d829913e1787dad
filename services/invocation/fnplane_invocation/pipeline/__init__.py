"""The steps that all frontends share: authentication, routing, dispatch, revocation, metrics and usage."""
