"""Stores the contexts that `fnplane login` saves, in a file that only its owner can read.

A context is a control plane's address together with a credential.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
from msgspec import Struct

from fnplane.client.errors import Invalid, NotFound
from fnplane.client.local import replace_file

LOCAL = "local"
"""The name of the built-in context (connection profile) for the `fnplane up` on this machine.

Unlike the contexts that `fnplane login` creates, it is never saved to the contexts file.
"""


class TokenRenewal(Struct, frozen=True):
    """What is needed to refresh a token at an OpenID provider."""

    endpoint: str
    client_id: str
    refresh_token: str
    due_at: float
    """The Unix time after which the token is refreshed."""
    use_id_token: bool = False


class Context(Struct, frozen=True, omit_defaults=True):
    """A control plane's address, with the credential and connection options to use for it."""

    server: str
    token: str | None = None
    bootstrap_secret: str | None = None
    renewal: TokenRenewal | None = None
    account: str | None = None
    ca_file: str | None = None
    allow_plaintext: bool = False


class SavedContexts(Struct):
    """The contents of the file in which `fnplane login` saves contexts (addresses with their credentials)."""

    current: str = LOCAL
    contexts: dict[str, Context] = {}

    def require(self, name: str) -> Context:
        """Return the saved context (an address and a credential) with this name, or raise `NotFound`.

        The built-in context `local` is never saved, so this method does not find it.
        """
        if name not in self.contexts:
            known = ", ".join([LOCAL, *self.contexts])
            raise NotFound(f"No context is named {name!r}. There are: {known}. `fnplane login` adds one.")
        return self.contexts[name]


def path() -> Path:
    """Return the path of the file in which `fnplane login` saves contexts (addresses with their credentials)."""
    return Path(os.getenv("XDG_CONFIG_HOME") or Path.home() / ".config") / "fnplane" / "contexts.json"


def load() -> SavedContexts:
    """Read the contexts (control plane addresses with their credentials) that `fnplane login` saved.

    If the file is missing, there are no contexts. If it cannot be read, raise `Invalid`.
    """
    try:
        return msgspec.json.decode(path().read_text(encoding="utf-8-sig"), type=SavedContexts)
    except FileNotFoundError:
        return SavedContexts()
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise Invalid(f"{path()} cannot be read: {error}. Fix it, or remove it and log in again.") from None


@contextmanager
def edit() -> Iterator[SavedContexts]:
    """Yield the logins (contexts) that `fnplane login` saved, and save any edits if the `with` block succeeds.

    A file lock lets only one process edit at a time. Without it, two processes could try to use the same saved refresh
    token, and an identity provider may accept each refresh token only once.
    """
    from filelock import FileLock

    try:
        path().parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(path().with_suffix(".lock"), timeout=60, mode=0o600):
            saved = load()
            yield saved
            replace_file(path(), msgspec.json.format(msgspec.json.encode(saved)).decode() + "\n", 0o600)
    except OSError as error:
        raise Invalid(f"{path()} cannot be written: {error.strerror or error}.") from None
