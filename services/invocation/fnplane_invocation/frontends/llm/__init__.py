"""The LLM frontend, which serves the OpenAI API in front of LLM functions."""
