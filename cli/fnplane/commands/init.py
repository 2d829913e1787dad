"""The `fnplane init` command."""

import re
import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from fnplane.commands import output
from fnplane.commands.deploy import FILE_NAME
from fnplane.commands.options import argument

_STARTER_DIR = Path(__file__).with_name("starter")

app = typer.Typer()


@app.command()
def init(
    directory: Annotated[
        Path, argument("The directory, which also names the function. Default: the current one.")
    ] = Path(),
) -> None:
    """Create a small example function that is ready to deploy."""
    name = re.sub(r"[^A-Za-z0-9]+", "-", directory.resolve().name).strip("-")[:128] or "hello"
    files = {
        directory / file_name: (_STARTER_DIR / file_name).read_text(encoding="utf-8")
        for file_name in (FILE_NAME, "server.py")
    }
    if existing := [str(path) for path in files if path.exists() or path.is_symlink()]:
        output.fail(f"Nothing was written, so as not to overwrite {' and '.join(existing)}.")
    try:
        directory.mkdir(parents=True, exist_ok=True)
        for path, text in files.items():
            with path.open("x", encoding="utf-8", newline="\n") as file:
                file.write(
                    text.replace("name: hello", f'name: "{name}"' if name.lower() == "null" else f"name: {name}")
                )
    except OSError as error:
        output.fail(f"{error.filename} cannot be written: {error.strerror}.")
    if sys.platform == "win32":
        output.print_line(f"Wrote {' and '.join(map(str, files))}. Next, build an image that runs server.py.")
        output.print_line(f"Name it in {FILE_NAME} as `image`, in place of `command`, and run `fnplane deploy`.")
        return
    directory_argument = "" if directory == Path() else f" {shlex.quote(str(directory))}"
    output.print_line(f"Wrote {' and '.join(map(str, files))}. Next:\n  fnplane deploy{directory_argument}")
    output.print_line(f"""  fnplane invoke {name} '{{"name": "world"}}'""")
