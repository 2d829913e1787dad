"""The Helm charts. Only `generate` is Python."""
