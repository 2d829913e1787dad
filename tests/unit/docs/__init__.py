"""Tests of the manual, and of the descriptions that it is generated from."""
