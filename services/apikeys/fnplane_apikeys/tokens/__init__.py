"""The admin tokens, service tokens and assertions that the control plane signs."""
