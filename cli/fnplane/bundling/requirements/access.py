"""Checks that pinned packages can be downloaded with only the credentials that an instance will have.

uv also finds credentials in the user's netrc file, keyring, variables and Git configuration. A resolution that relied
on those succeeds here, and its install would then fail on every host.
"""

from urllib.parse import urlsplit

import httpx2

from fnplane.bundling.requirements.credentials import Credentials
from fnplane.bundling.requirements.files import Table
from fnplane.bundling.requirements.lock import sources_of
from fnplane.client import Invalid

_TIMEOUT_SECONDS = 10
_REFUSALS = (401, 403, 404)
"""Some servers answer 404 so as not to reveal what is private."""


def check_access(packages: list[Table], credentials: Credentials) -> None:
    """Ask each repository, and each server for one of its files. Raise `Invalid` if one refuses."""
    samples: dict[str, tuple[str, str]] = {}
    for package in packages:
        for source in (it for it in sources_of(package) if "url" in it):
            url = source["url"]
            if "commit-id" in source:
                samples[url] = package["name"], f"{url.rstrip('/')}/info/refs?service=git-upload-pack"
            else:
                samples.setdefault(url if "archive" in package else urlsplit(url).netloc, (package["name"], url))
    for name, url in samples.values():
        host = urlsplit(url).hostname or ""
        if (status := _status_of(url, credentials.basic_auth(host))) not in _REFUSALS:
            continue
        if host in credentials.logins:
            names = " and ".join(sorted(credentials.logins[host].secret_names))
            raise Invalid(f"{host} answers {status} when asked for {name} with the credential in {names}.")
        raise Invalid(
            f"{host} answers {status} when asked for {name} without a credential. Instances do not get the ones in "
            f"your netrc file, keyring or variables. Write the URL as `https://user:${{TOKEN}}@{host}/...` in the "
            "requirements, and add TOKEN to `secrets` in fnplane.yaml. For a named index, add UV_INDEX_<NAME>_USERNAME "
            "and UV_INDEX_<NAME>_PASSWORD to `secrets`."
        )


def _status_of(url: str, auth: tuple[str, str] | None) -> int | None:
    """Return the status of a download, or None if the server cannot be reached, which says nothing about a login."""
    try:
        with httpx2.stream("GET", url, auth=auth, headers={"range": "bytes=0-0"}, timeout=_TIMEOUT_SECONDS) as response:
            return response.status_code
    except (httpx2.HTTPError, ImportError):  # A SOCKS proxy needs a library that may not be installed.
        return None
