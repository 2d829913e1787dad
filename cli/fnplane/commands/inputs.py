"""Reads request bodies and secrets from arguments, files, standard input and prompts."""

import sys
from pathlib import Path

import typer

from fnplane.commands import output


def read_argument(text: str) -> bytes:
    """Return the bytes of an argument, which is literal text, `@FILE`, or `-` for standard input."""
    if text == "-":
        return sys.stdin.buffer.read()
    try:
        return (
            Path(text[1:]).expanduser().read_bytes() if text.startswith("@") else text.encode(errors="surrogateescape")
        )
    except OSError as error:
        output.fail(f"{text[1:]} cannot be read: {error.strerror}.")


def read_secret(source: str) -> str:
    """Read a secret from `@FILE` or `-`, without the final newline and byte-order mark that editors add."""
    try:
        return read_argument(source).decode("utf-8-sig").removesuffix("\n").removesuffix("\r")
    except UnicodeDecodeError:
        output.fail("A secret must be text in UTF-8.")


def prompt_secret(prompt: str) -> str:
    """Prompt for a secret without echoing it, or read it from standard input if that is not a terminal."""
    return str(typer.prompt(prompt, hide_input=True, err=True)) if sys.stdin.isatty() else read_secret("-")
