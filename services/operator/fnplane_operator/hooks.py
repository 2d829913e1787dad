"""The Jobs of the Helm chart: `check FILE` before an install or an upgrade, and `drain` before an uninstall."""

import asyncio
import json
import sys
from pathlib import Path

from fnplane_core.errors import Invalid
from fnplane_core.kubernetes.client import connect
from fnplane_core.kubernetes.names import OPERATOR_NAMESPACE
from fnplane_operator.backend import NVCFBackend, effective


def check(file: Path) -> None:
    """That it runs at all proves the image, before a running agent is stopped for it."""
    try:
        effective(json.loads(file.read_bytes()))
    except Invalid as error:
        sys.exit(f"The values are refused, and nothing was changed. {error}")


async def drain() -> None:
    """Helm would remove the operator along with the `NVCFBackend`, which nothing could then let go."""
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
