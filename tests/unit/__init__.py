"""Tests of single libraries and services, laid out like the source."""
