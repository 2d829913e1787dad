"""The Helm charts. The only Python here is the `generate` package."""
