"""The API that cluster agents call: authentication, assignments, status reports and instance credentials."""
