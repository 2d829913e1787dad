"""Stores and serves each instance's latest log lines, which its agent sends."""
