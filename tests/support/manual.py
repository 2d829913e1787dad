"""Reads the code blocks of the project's Markdown pages, and runs commands as a user at a terminal would."""

import os
import re
import subprocess
import sys
from pathlib import Path

from tests.support.commands import environment
from tests.support.waiting import DEADLINE

ROOT = Path(__file__).parents[2]


def code_blocks(page, language="sh"):
    """Return a page's fenced blocks in one language. `page` is relative to the repository."""
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


class Terminal:
    """A user's shell, with `fnplane` on its path and an empty home directory, `home`.

    The keyword arguments become environment variables, as described in `environment`. Give `data_dir` to select an
    `fnplane up`, because other tests run control planes at the same time.
    """

    def __init__(self, home, **settings):
        self.home = home
        home.mkdir()
        (home / ".venv").symlink_to(sys.prefix)
        path = os.pathsep.join([f"{sys.prefix}/bin", os.environ["PATH"]])
        directories = {"XDG_DATA_HOME": "", "XDG_CONFIG_HOME": "", "XDG_CACHE_HOME": ""}
        self.variables = environment(**{"HOME": home, "PATH": path} | directories | settings)

    def run(self, script, directory=".", input=""):
        """Run a script in a directory under `home`, assert that every command succeeds, and return all its output."""
        ran = subprocess.run(
            ["bash", "-ec", script],
            cwd=self.home / directory,
            env=self.variables,
            input=input,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=6 * DEADLINE,
        )
        assert ran.returncode == 0, ran.stdout
        return ran.stdout


def delete_function(api, name):
    """Delete every version of the function that a test's commands deployed, if they got that far."""
    for function in api.functions():
        for version in function.versions if function.name == name else ():
            api.delete(version)
