"""Property-based tests, fuzzing of the API, and tests of the default limits."""
