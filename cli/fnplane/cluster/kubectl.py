"""Runs `kubectl`, so that every authentication method in the user's kubeconfig also works for fnplane."""

import json
import subprocess
import sys
from dataclasses import dataclass
from typing import Any, Self

from fnplane_core.errors import Misconfigured


@dataclass(frozen=True)
class Context:
    """Runs `kubectl` against the kube context `name`."""

    name: str

    @classmethod
    def announced(cls, name: str | None) -> Self:
        """Select the named kube context, or the current one, and print it with its server.

        The context is printed because acting on the wrong cluster is the most common mistake.
        """
        config = cls(name or "").json("config", "view", "--minify", "--output=json")
        context, server = config["contexts"][0]["name"], config["clusters"][0]["cluster"]["server"]
        print(f"Using the context {context}, whose server is {server}.", file=sys.stderr)
        return cls(context)

    def run(self, *arguments: str, input: str = "") -> str:
        command = ["kubectl", f"--context={self.name}", *arguments]
        try:
            done = subprocess.run(command, input=input, capture_output=True, text=True, check=False)
        except FileNotFoundError:
            raise Misconfigured("This needs kubectl on the PATH.") from None
        if done.returncode:
            raise Misconfigured(f"kubectl {arguments[0]} failed: {' '.join(done.stderr.splitlines()[-3:])}")
        return done.stdout

    def json(self, *arguments: str) -> Any:
        return json.loads(self.run(*arguments) or "null")

    def find(self, *what: str) -> Any:
        """Return the result of `kubectl get`, or None if the object does not exist."""
        return self.json("get", *what, "--ignore-not-found", "--output=json")
