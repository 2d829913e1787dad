"""The latest lines of each instance, which its agent sends."""
