"""Builders and servers of charts, for tests of chart validation."""
