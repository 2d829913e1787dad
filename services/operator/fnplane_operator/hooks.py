"""The Helm chart's hook Jobs. Usage: `check FILE` before an install or upgrade, or `drain` before an uninstall."""

import asyncio
import json
import sys
from pathlib import Path

from fnplane_contracts.errors import Invalid
from fnplane_kube.client import connect
from fnplane_kube.names import OPERATOR_NAMESPACE
from fnplane_operator.backend import NVCFBackend, effective_spec


def check(file: Path) -> None:
    """Validate the `NVCFBackend` specification in a JSON file, and exit with an error if it is invalid.

    An `NVCFBackend` is the custom resource that configures a cluster's agent. Helm runs this check as a hook before an
    upgrade, in the new release's container image. So if that image cannot run, the upgrade also fails, while the old
    agent is still running.
    """
    try:
        effective_spec(json.loads(file.read_bytes()))
    except Invalid as error:
        sys.exit(f"The values are refused, and nothing was changed. {error}")


async def drain() -> None:
    """Delete every `NVCFBackend`, and wait until the operator has cleaned up and the objects are gone.

    Without this hook, `helm uninstall` would delete the operator at the same time as these objects. Only the operator
    removes their finalizers, so the objects would never finish being deleted.
    """
    async with connect("fnplane-operator") as kubernetes:
        while backends := (await kubernetes.find(NVCFBackend, namespace=OPERATOR_NAMESPACE))[0]:
            for backend in backends:
                await kubernetes.delete(NVCFBackend, backend.metadata.name, OPERATOR_NAMESPACE)
            await asyncio.sleep(1)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["check", file]:
            check(Path(file))
        case ["drain"]:
            asyncio.run(drain())
        case _:
            sys.exit(__doc__)
