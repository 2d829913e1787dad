"""End-to-end tests of accounts, credentials, authorization, sharing and usage."""
