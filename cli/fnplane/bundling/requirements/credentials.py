"""Finds the credentials that requirements refer to, and keeps their values out of messages."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from urllib.parse import quote, unquote

from pydantic import ValidationError

from fnplane.bundling.requirements.files import Table, read_toml, strings_in, table_at
from fnplane.bundling.requirements.inputs import Inputs
from fnplane.bundling.requirements.project import PYPROJECT
from fnplane.client import Invalid
from fnplane_contracts.bundles import IndexLogin

_REFERENCE = re.compile(r"\$\{(?!PROJECT_ROOT\})([^}]*)\}")
# A password that was written literally may have characters that a URL cannot, such as `#` and `/`.
_USERINFO = r"[^/\s]*|[^/\s:\[]*:(?!\d+/)\S*"
_LOGIN = re.compile(rf"(?P<scheme>https?://)(?P<userinfo>{_USERINFO})@(?P<host>\[[^]]*\]|[^/\s:#?]*)", re.IGNORECASE)
_SHORTEST_SECRET = 4
"""Shorter values occur in any text by chance."""
_SHORTEST_TOKEN = 16
"""A shorter password may be a word that is also in a package's name."""


def without_login(text: str) -> str:
    """Remove the user name and password from each URL in a text."""
    return _LOGIN.sub(r"\g<scheme>\g<host>", text)


@dataclass
class Credentials:
    """The logins that a folder declares."""

    _secrets: Mapping[str, str] = field(repr=False)
    logins: dict[str, IndexLogin] = field(default_factory=dict)
    """The login for each host name."""
    variables: dict[str, str] = field(default_factory=dict, repr=False)
    """The environment variables that give uv the secrets."""

    @classmethod
    def find(cls, inputs: Inputs, secrets: Mapping[str, str]) -> "Credentials":
        """Raise `Invalid` if a credential is written in a file, or refers to a secret that is not in `secrets`."""
        credentials = cls(secrets)
        for place, text in inputs.declarations:
            credentials._add_urls(place, text)
        for index in inputs.indexes:
            credentials._add_index(index)
        others = [value for key, value in inputs.settings.items() if key != "index"]
        sources = [table_at(read_toml(project / PYPROJECT), "tool", "uv", "sources") for project in inputs.projects]
        for text in strings_in([others, sources]):
            if login := _LOGIN.search(text):
                raise Invalid(
                    f"The URL of {login['host']} in uv's settings has a credential, but the file is uploaded, and uv "
                    "does not expand secrets there. Use a named index under `tool.uv.index`, or write the dependency "
                    f"as `name @ {login['scheme']}user:${{TOKEN}}@{login['host']}/...` and add TOKEN to `secrets`."
                )
        return credentials

    def basic_auth(self, host: str) -> tuple[str, str] | None:
        """Return the user name and password for a host, with the secrets' values."""
        if not (login := self.logins.get(host)):
            return None
        return _substitute(login.username, self._secrets), _substitute(login.password, self._secrets)

    def expand(self, url: str) -> str:
        """Return a URL with the secrets' values in it."""
        return _substitute(url, self.variables)

    def redact(self, text: str) -> str:
        """Remove the logins from a text's URLs, and replace any other use of a secret's value with its name."""
        text = without_login(text)
        for name in sorted({name for login in self.logins.values() for name in login.secret_names}):
            if len(value := self._secrets[name]) >= _SHORTEST_SECRET:
                text = text.replace(quote(value, safe=""), f"${{{name}}}").replace(value, f"${{{name}}}")
        return text

    def is_password_in(self, text: str) -> bool:
        """Return whether a text has a password, or a token that is used as a user name, of a token's length."""
        tokens = [login[1] or login[0] for host in self.logins if (login := self.basic_auth(host))]
        return any(len(it) >= _SHORTEST_TOKEN and (it in text or quote(it, safe="") in text) for it in tokens)

    def _add_urls(self, place: str, text: str) -> None:
        for match in _LOGIN.finditer(text):
            username, _, password = match["userinfo"].partition(":")
            if not (_REFERENCE.fullmatch(password) if password else _REFERENCE.search(username)):
                raise Invalid(
                    f"{place} has a credential for {match['host']}, but the file is uploaded. Write "
                    f"`{match['scheme']}user:${{TOKEN}}@{match['host']}`, and add TOKEN to `secrets` in fnplane.yaml."
                )
            for name in _REFERENCE.findall(match["userinfo"]):
                if not re.fullmatch(r"[A-Z_][A-Z0-9_]*", name):
                    raise Invalid(f"{place} uses ${{{name}}}, but such a name must be in upper case, as for pip.")
                if name not in self._secrets:
                    raise Invalid(f"{place} uses ${{{name}}}. Add {name} to `secrets` in fnplane.yaml.")
                self.variables[name] = quote(self._secrets[name], safe="")
            self._add_login(place, match["host"], unquote(username), password)
        if stray := _REFERENCE.search(without_login(text)):
            raise Invalid(
                f"{place} uses {stray[0]} outside a URL's user name and password, so its value would be stored with "
                f"the pins. Write the value itself, or if it is secret, `https://user:{stray[0]}@host/...`."
            )

    def _add_index(self, index: Table) -> None:
        """Add the login of an index in uv's settings, which uv reads from variables named after the index."""
        url, name = str(index.get("url", "")), str(index.get("name", "<name>"))
        prefix = f"UV_INDEX_{re.sub(r'[^A-Z0-9<>]', '_', name.upper())}"
        username, password = f"{prefix}_USERNAME", f"{prefix}_PASSWORD"
        written = _LOGIN.match(url)
        if _REFERENCE.search(url) or (written and (":" in written["userinfo"] or password not in self._secrets)):
            raise Invalid(
                f"The URL of the index {name} in uv's settings has a credential or a variable. Remove it, and add "
                f"{username} and {password} to `secrets` in fnplane.yaml."
            )
        given = {it: self._secrets[it] for it in (username, password) if it in self._secrets}
        if given and (host := re.match(r"https?://(\[[^]]*\]|[^/:]+)", without_login(url))):
            literal = unquote(written["userinfo"]) if written else ""
            self.variables |= {username: literal, password: ""} | given
            login = f"${{{username}}}" if username in given else literal, f"${{{password}}}" * (password in given)
            self._add_login(f"The index {name}", host[1], *login)

    def _add_login(self, place: str, host: str, username: str, password: str) -> None:
        try:
            login = IndexLogin(host=host.strip("[]").lower(), username=username, password=password)
        except ValidationError as error:
            raise Invalid(f"{place} has a login whose {error.errors()[0]['loc'][0]} is not valid.") from None
        if self.logins.setdefault(login.host, login) != login:
            raise Invalid(f"{place} has a second login for {login.host}, but an install can use only one for a host.")


def _substitute(text: str, values: Mapping[str, str]) -> str:
    return _REFERENCE.sub(lambda reference: values[reference[1]], text)
