"""The console: pages for a browser, and a relay that adds their user's credential to what they ask of the API."""
