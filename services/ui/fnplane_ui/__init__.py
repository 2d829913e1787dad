"""The web console: its static pages, and a proxy that adds the signed-in user's credential to their API requests."""
