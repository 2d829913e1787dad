"""Runs `kubectl`, so that every authentication method in the user's kubeconfig also works for fnplane."""

import json
import subprocess
import sys
from dataclasses import dataclass
from typing import Any, Self

from fnplane_contracts.errors import Misconfigured


@dataclass(frozen=True)
class Kubectl:
    """Runs `kubectl` against the kube context `name`."""

    name: str

    @classmethod
    def select_and_print(cls, name: str | None) -> Self:
        """Return a `Kubectl` for the kube context `name`, or for the current context if `name` is None.

        The kubeconfig is not changed. The context and its server are printed, because acting on the wrong cluster is
        the most common mistake.
        """
        config = cls(name or "").run_json("config", "view", "--minify", "--output=json")
        context, server = config["contexts"][0]["name"], config["clusters"][0]["cluster"]["server"]
        print(f"Using the context {context}, whose server is {server}.", file=sys.stderr)
        return cls(context)

    def run(self, *arguments: str, input: str = "") -> str:
        command = ["kubectl", f"--context={self.name}", *arguments]
        try:
            result = subprocess.run(command, input=input, capture_output=True, encoding="utf-8", check=False)
        except FileNotFoundError:
            raise Misconfigured("This needs kubectl on the PATH.") from None
        if result.returncode:
            raise Misconfigured(f"kubectl {arguments[0]} failed: {' '.join(result.stderr.splitlines()[-3:])}")
        return result.stdout

    def run_json(self, *arguments: str) -> Any:
        return json.loads(self.run(*arguments) or "null")

    def find(self, *resource: str) -> Any:
        """Return the parsed JSON output of `kubectl get`, or None if the object does not exist."""
        return self.run_json("get", *resource, "--ignore-not-found", "--output=json")
