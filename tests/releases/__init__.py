"""Tests of compatibility with the data, schemas and routes of earlier releases."""
