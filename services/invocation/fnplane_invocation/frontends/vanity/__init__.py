"""The vanity frontend, which serves functions under custom host names and paths.

The platform's administrator defines those names in a YAML file, called the vanity file.
"""
