"""The vanity frontend, which serves functions under host names and paths that an operator defines in a file."""
