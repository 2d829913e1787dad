"""The infrastructure that all services share: storage, messaging, identity, HTTP serving and service clients."""
