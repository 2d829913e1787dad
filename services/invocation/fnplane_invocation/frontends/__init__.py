"""The frontends, each of which accepts function calls in one protocol.

A frontend recognizes its requests, parses them and formats their errors. The pipeline does the rest.
"""
