"""The API's models and pure rules. Nothing here does I/O, or imports more than the standard library and pydantic."""
