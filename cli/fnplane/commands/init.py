"""The `fnplane init` command, which copies one of the templates in the folder `starter`, and `fnplane schema`.

A template's Python files end in `.py-tpl`, so that installers and linters do not take them for modules of fnplane.
"""

import os
import re
import shlex
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from fnplane.commands import output
from fnplane.commands.common import ErrorReportingCommand
from fnplane.commands.options import argument

_STARTER_DIR = Path(__file__).with_name("starter")
SCHEMA_FILE = "fnplane.schema.json"
_SCHEMA = Path(__file__).with_name(SCHEMA_FILE)

app = typer.Typer()


class Template(StrEnum):
    DEFAULT = "default"
    FASTAPI = "fastapi"
    LITSERVE = "litserve"
    VLLM = "vllm"
    TASK = "task"


@app.command(cls=ErrorReportingCommand)
def init(
    directory: Annotated[
        Path, argument("The directory, which also names the function or task. Default: the current one.")
    ] = Path(),
    template: Annotated[
        Template,
        typer.Option(
            help="What to create: a server that needs only Python (`default`), a FastAPI app (`fastapi`), a LitServe "
            "server with dynamic batching (`litserve`), an LLM on a GPU (`vllm`), or a batch job (`task`).",
            metavar="NAME",
            show_default=False,
        ),
    ] = Template.DEFAULT,
) -> None:
    """Create a small function or task that is ready to run. No file is overwritten."""
    from fnplane.bundling.exclusions import Exclusions, real_path

    root = real_path(directory)
    Exclusions(root, ignore=(), skip=()).check_root()
    name = re.sub(r"[^A-Za-z0-9.]+", "-", root.name).strip("-.")[:128] or "hello"
    files = _render(template, name)
    # A schema that is already there is no reason to refuse, as the user did not write it.
    if template is not Template.TASK and not os.path.lexists(directory / SCHEMA_FILE):
        files[SCHEMA_FILE] = _SCHEMA.read_text(encoding="utf-8")
    _write_new_files(directory, files)
    steps = _next_steps(template, name)
    if root != real_path(Path()):
        steps.insert(0, f"cd {_quote(directory)}")
    output.print_line("\n  ".join([f"Wrote {', '.join(files)}. Next:", *steps]))


@app.command()
def schema() -> None:
    """Print the JSON Schema of fnplane.yaml, with which an editor completes and checks that file."""
    sys.stdout.write(_SCHEMA.read_text(encoding="utf-8"))


def _render(template: Template, name: str) -> dict[str, str]:
    """Return the text of each of a template's files, by file name."""
    field = f'name: "{name}"' if name.lower() == "null" else f"name: {name}"
    return {
        file.name.removesuffix("-tpl"): file.read_text(encoding="utf-8").replace("name: hello", field)
        for file in sorted((_STARTER_DIR / template).iterdir())
    }


def _write_new_files(directory: Path, files: dict[str, str]) -> None:
    """Write `files` into a directory. If any of them exists, write none, and exit."""
    paths = [directory / file_name for file_name in files]
    try:
        if existing := [str(path) for path in paths if path.exists() or path.is_symlink()]:
            output.fail(f"Nothing was written, so as not to overwrite {' and '.join(existing)}.")
        directory.mkdir(parents=True, exist_ok=True)
        for path in paths:
            with path.open("x", encoding="utf-8", newline="\n") as file:
                file.write(files[path.name])
    except OSError as error:
        output.fail(f"{error.filename or directory} cannot be written: {error.strerror}.")


def _next_steps(template: Template, name: str) -> list[str]:
    """Return the commands that run a new function or task, from its directory."""
    if template is Template.TASK:
        return [f"fnplane task run {name} -- python3 job.py", f"fnplane task download {name}"]
    if template is not Template.DEFAULT:
        body = ' "@request.json"'  # PowerShell needs the quotes.
    elif sys.platform == "win32":
        body = ""  # No way of quoting JSON works in both cmd and PowerShell.
    else:
        body = """ '{"name": "world"}'"""
    return ["fnplane deploy", f"fnplane invoke {name}{body}"]


def _quote(path: Path) -> str:
    return f'"{path}"' if sys.platform == "win32" else shlex.quote(str(path))
