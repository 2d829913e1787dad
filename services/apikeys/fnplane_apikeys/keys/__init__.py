"""API keys, and the policies that say what each key may do."""
