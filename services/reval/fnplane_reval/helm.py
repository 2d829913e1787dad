"""Runs `helm` on local files, without this process's environment and with limits on memory, CPU time and output."""

import asyncio
import json
import re
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from subprocess import DEVNULL, PIPE
from typing import Any

from fnplane_core.charts import RELEASE
from fnplane_core.errors import Unavailable
from fnplane_reval.faults import BadChart
from fnplane_reval.settings import ChartSettings

_CAPPED = 'ulimit -c 0; ulimit -d "$1"; ulimit -t "$2"; shift 2; exec "$@"'
_OUT_OF_MEMORY = re.compile(r"out of memory|cannot allocate memory|pthread_create failed|stack overflow")
_NOT_IN_YAML = re.compile("[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff\ud800-\udfff]")
_COMPLAINT_BYTES = 64 * 1024


def find_helm() -> str:
    """Return the path of the `helm` program, or raise Unavailable."""
    if program := shutil.which("helm"):
        return str(Path(program).absolute())
    raise Unavailable("Charts need the program helm, which is not on the PATH of the reval service.", retry_after=60)


@dataclass(frozen=True)
class Helm:
    program: str
    scratch: Path
    settings: ChartSettings

    async def template(self, chart: str, values: Any, *options: str, limit: int) -> str:
        """Run `helm template` and return its output, which may be at most `limit` bytes.

        `chart` is a path within the scratch directory. The caller must apply a timeout.
        """
        (self.scratch / "values.json").write_bytes(_as_yaml(values))
        memory, seconds = self.settings.max_chart_memory_bytes, self.settings.max_chart_render_seconds
        process = await asyncio.create_subprocess_exec(
            # The CPU time limit ends a helm process that outlives this service.
            *("/bin/sh", "-c", _CAPPED, "sh", str(memory // 1024), str(2 * seconds + 5), self.program),
            *("template", RELEASE, f"./{chart}", "--values=values.json", *options),
            cwd=self.scratch,
            env={"HOME": str(self.scratch), "GOMAXPROCS": "2", "GOMEMLIMIT": str(memory // 2)},
            stdin=DEVNULL,
            stdout=PIPE,
            stderr=PIPE,
        )
        assert process.stdout
        assert process.stderr
        complaint = asyncio.create_task(_last_words(process.stderr))
        try:
            output = await process.stdout.readexactly(limit + 1)
        except asyncio.IncompleteReadError as ended:
            output = ended.partial
            await process.wait()
        finally:
            with suppress(ProcessLookupError):
                process.kill()
            await process.stdout.read()
            await asyncio.gather(process.wait(), complaint)
        if len(output) > limit:
            raise too_much_output(self.settings)
        if process.returncode:
            raise self._failure(complaint.result(), process.returncode)
        return output.decode(errors="replace")

    def _failure(self, complaint: str, status: int) -> Exception:
        """Return the exception for a failed run: InvalidChart if the chart is at fault, and Unavailable otherwise."""
        _, is_reported, report = complaint.partition("Error: ")
        if not is_reported and _OUT_OF_MEMORY.search(complaint):
            return BadChart(
                f"helmChart: rendering needs over {self.settings.max_chart_memory_bytes} bytes of memory "
                "(FNPLANE_MAX_CHART_MEMORY_BYTES). Look for a loop or a value that grows without end."
            )
        if not is_reported and status not in (1, 2):  # A Go program that panics exits with 2.
            return Unavailable(f"helm cannot be run, or was killed: it ended with status {status}.")
        said = " ".join((report or complaint).partition("Use --debug flag")[0].replace(f"{self.scratch}/", "").split())
        said = said if len(said) < 1500 else f"{said[:1000]} ... {said[-500:]}"
        return BadChart(f"helmChart does not render: {said.rstrip('.')}. Try it with `helm template` and these values.")


def too_much_output(settings: ChartSettings) -> BadChart:
    return BadChart(
        f"helmChart: it renders to over {settings.max_chart_rendered_bytes} bytes "
        "(FNPLANE_MAX_CHART_RENDERED_BYTES). Make it smaller."
    )


async def _last_words(stream: asyncio.StreamReader) -> str:
    """Read helm's standard error to its end, and return a bounded part that includes the error message.

    Any number of warnings can precede the error, so the oldest of them are dropped.
    """
    kept = b""
    while chunk := await stream.read(_COMPLAINT_BYTES):
        has_begun = b"Error: " in kept or b"fatal error" in kept
        kept = (kept + chunk)[: 2 * _COMPLAINT_BYTES] if has_begun else kept[-_COMPLAINT_BYTES:] + chunk
    return kept.decode(errors="replace")


def _as_yaml(values: Any) -> bytes:
    """Serialise chart values as JSON that is also valid YAML with the same meaning.

    JSON quotes every string, so YAML cannot read one as another type. Non-ASCII characters are written as they are,
    because YAML has no surrogate pairs, except for the few that YAML would alter, which are escaped.
    """
    return _NOT_IN_YAML.sub(lambda it: f"\\u{ord(it[0]):04x}", json.dumps(values, ensure_ascii=False)).encode()
