"""The LLM door: OpenAI's routes in front of LLM functions."""
