"""The planes that `fnplane login` has saved, each under a name, in a file that only its owner can read."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
from msgspec import Struct

from fnplane.client.errors import Invalid, NotFound

LOCAL = "local"
"""Not saved: the `fnplane up` of this machine."""


class Renewal(Struct, frozen=True):
    """How an OpenID provider's token is replaced."""

    endpoint: str
    client_id: str
    refresh_token: str
    due_at: float
    use_id_token: bool = False


class Context(Struct, frozen=True, omit_defaults=True):
    server: str
    token: str | None = None
    bootstrap_secret: str | None = None
    renewal: Renewal | None = None
    account: str | None = None
    ca_file: str | None = None
    allow_plaintext: bool = False


class Contexts(Struct):
    current: str = LOCAL
    contexts: dict[str, Context] = {}

    def named(self, name: str) -> Context:
        if name not in self.contexts:
            known = ", ".join([LOCAL, *self.contexts])
            raise NotFound(f"No context is named {name!r}. There are: {known}. `fnplane login` adds one.")
        return self.contexts[name]


def path() -> Path:
    return Path(os.getenv("XDG_CONFIG_HOME") or Path.home() / ".config") / "fnplane" / "contexts.json"


def load() -> Contexts:
    try:
        return msgspec.json.decode(path().read_text(encoding="utf-8-sig"), type=Contexts)
    except FileNotFoundError:
        return Contexts()
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise Invalid(f"{path()} cannot be read: {error}. Mend it, or remove it and log in again.") from None


@contextmanager
def changing() -> Iterator[Contexts]:
    """One process at a time, since a provider may honour a refresh token only once."""
    from filelock import FileLock

    from fnplane_core.files import write_atomically

    try:
        path().parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(path().with_suffix(".lock"), timeout=60, mode=0o600):
            saved = load()
            yield saved
            write_atomically(path(), msgspec.json.format(msgspec.json.encode(saved)).decode() + "\n")
    except OSError as error:
        raise Invalid(f"{path()} cannot be written: {error.strerror or error}.") from None
