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

from fnplane_contracts.charts import RELEASE_NAME
from fnplane_contracts.errors import Unavailable
from fnplane_reval.errors import InvalidChart
from fnplane_reval.settings import ChartSettings

_ULIMIT_SCRIPT = 'ulimit -c 0; ulimit -d "$1"; ulimit -t "$2"; shift 2; exec "$@"'
_OUT_OF_MEMORY = re.compile(r"out of memory|cannot allocate memory|pthread_create failed|stack overflow")
_UNSAFE_IN_YAML = re.compile("[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff\ud800-\udfff]")
_MAX_STDERR_BYTES = 64 * 1024


def find_helm() -> str:
    """Return the path of the `helm` program, or raise Unavailable."""
    if program := shutil.which("helm"):
        return str(Path(program).absolute())
    raise Unavailable("Charts need the program helm, which is not on the PATH of the reval service.", retry_after=60)


@dataclass(frozen=True)
class HelmRunner:
    """Runs Helm with limits on its memory, CPU time and output size.

    `program` is the path of the `helm` executable, and `scratch` is its working directory.
    """

    program: str
    scratch: Path
    settings: ChartSettings

    async def template(self, chart: str, values: Any, *options: str, limit: int) -> str:
        """Run `helm template` and return its output, which may be at most `limit` bytes.

        `chart` is a path inside `self.scratch`, the directory in which Helm runs. The caller must apply a timeout.
        """
        (self.scratch / "values.json").write_bytes(_as_yaml(values))
        memory, seconds = self.settings.max_chart_memory_bytes, self.settings.max_chart_render_seconds
        process = await asyncio.create_subprocess_exec(
            # The CPU time limit ends a helm process that outlives this service.
            *("/bin/sh", "-c", _ULIMIT_SCRIPT, "sh", str(memory // 1024), str(2 * seconds + 5), self.program),
            *("template", RELEASE_NAME, f"./{chart}", "--values=values.json", *options),
            cwd=self.scratch,
            env={"HOME": str(self.scratch), "GOMAXPROCS": "2", "GOMEMLIMIT": str(memory // 2)},
            stdin=DEVNULL,
            stdout=PIPE,
            stderr=PIPE,
        )
        assert process.stdout
        assert process.stderr
        stderr = asyncio.create_task(_read_stderr(process.stderr))
        try:
            output = await process.stdout.readexactly(limit + 1)
        except asyncio.IncompleteReadError as ended:
            output = ended.partial
            await process.wait()
        finally:
            with suppress(ProcessLookupError):
                process.kill()
            await process.stdout.read()
            await asyncio.gather(process.wait(), stderr)
        if len(output) > limit:
            raise output_limit_error(self.settings)
        if process.returncode:
            raise self._error_for_exit(stderr.result(), process.returncode)
        return output.decode(errors="replace")

    def _error_for_exit(self, stderr: str, status: int) -> Exception:
        """Return the exception to raise after a `helm` process has failed.

        It is `InvalidChart` if the chart is at fault, and `Unavailable` otherwise.
        """
        _, is_reported, report = stderr.partition("Error: ")
        if not is_reported and _OUT_OF_MEMORY.search(stderr):
            return InvalidChart(
                f"helmChart: rendering needs over {self.settings.max_chart_memory_bytes} bytes of memory "
                "(FNPLANE_MAX_CHART_MEMORY_BYTES). Look for a loop or a value that grows without end."
            )
        if not is_reported and status not in (1, 2):  # A Go program that panics exits with 2.
            return Unavailable(f"helm cannot be run, or was killed: it ended with status {status}.")
        message = " ".join((report or stderr).partition("Use --debug flag")[0].replace(f"{self.scratch}/", "").split())
        message = message if len(message) < 1500 else f"{message[:1000]} ... {message[-500:]}"
        return InvalidChart(
            f"helmChart does not render: {message.rstrip('.')}. Try it with `helm template` and these values."
        )


def output_limit_error(settings: ChartSettings) -> InvalidChart:
    return InvalidChart(
        f"helmChart: it renders to over {settings.max_chart_rendered_bytes} bytes "
        "(FNPLANE_MAX_CHART_RENDERED_BYTES). Make it smaller."
    )


async def _read_stderr(stream: asyncio.StreamReader) -> str:
    """Read helm's standard error to its end, and return a bounded part that includes the error message.

    Any number of warnings can precede the error, so the oldest of them are dropped.
    """
    buffered = b""
    while chunk := await stream.read(_MAX_STDERR_BYTES):
        error_has_begun = b"Error: " in buffered or b"fatal error" in buffered
        buffered = (
            (buffered + chunk)[: 2 * _MAX_STDERR_BYTES] if error_has_begun else buffered[-_MAX_STDERR_BYTES:] + chunk
        )
    return buffered.decode(errors="replace")


def _as_yaml(values: Any) -> bytes:
    """Serialise chart values as JSON that `helm`'s YAML parser reads with the same meaning.

    JSON is used because it quotes every string, so the parser cannot mistake a string for another type. Most non-ASCII
    characters are written as they are. JSON would escape some of them as surrogate pairs, which YAML does not support.
    Only the few characters that YAML would alter if they were unescaped are escaped.
    """
    return _UNSAFE_IN_YAML.sub(lambda match: f"\\u{ord(match[0]):04x}", json.dumps(values, ensure_ascii=False)).encode()
