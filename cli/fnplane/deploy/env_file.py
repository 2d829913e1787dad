"""Reads the file of secrets that `envFile` names, and keeps it out of an image's build."""

import io
import re
from pathlib import Path

from dotenv.parser import parse_stream

from fnplane.bundling.exclusions import path_in, real_path, with_parents
from fnplane.bundling.ignore_patterns import parse_patterns
from fnplane.client import Invalid

_BUILD_IGNORE_FILES = (".dockerignore", ".containerignore", "Dockerfile.dockerignore", "Containerfile.dockerignore")


def read_env_file(path: Path) -> dict[str, str] | None:
    """Return the variables in a `.env` file, or None if it does not exist. No error quotes the file's text."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except FileNotFoundError:
        return None
    except OSError as error:
        raise Invalid(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise Invalid(f"{path} is not UTF-8 text. Save it as that.") from None
    variables = {}
    for name, value, (source, first_line), is_malformed in parse_stream(io.StringIO(text)):
        line = first_line + source[: len(source) - len(source.lstrip())].count("\n")
        if name is None and not is_malformed:
            continue
        if name is None or value is None or not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_.-]*", name) or "\0" in value:
            raise Invalid(f"{path}, line {line}: must be NAME=value, with any quotes closed.")
        if re.search(r"\$\{\w", value) and not source.partition("=")[2].lstrip().startswith("'"):
            raise Invalid(
                f"{path}, line {line}: {name} has ${{...}} in it, and variables are not expanded here. "
                "Write the whole value, or put it in single quotes if it is meant as it is."
            )
        variables[name] = value
    return variables


def check_left_out_of_build(env_file: Path, context: Path) -> None:
    """Raise `Invalid` if building the folder `context` would hand the file to the container engine."""
    for location in {real_path(env_file.parent) / env_file.name, real_path(env_file)}:
        if location.exists() and (path := path_in(context, location)):
            # Which file applies depends on the engine, and only the first is read by all of them.
            for name in _BUILD_IGNORE_FILES:
                if (name == ".dockerignore" or (context / name).exists()) and not _is_ignored(path, context / name):
                    raise Invalid(
                        f"{env_file} could be built into the image. Add the line `{path}` to {context / name}."
                    )


def _is_ignored(path: str, ignore_file: Path) -> bool:
    try:
        lines = [line.strip() for line in ignore_file.read_text(encoding="utf-8-sig", errors="replace").splitlines()]
        # Unlike those of `.gitignore`, these patterns all start at the folder, and may name a file with a final slash.
        rooted = [re.sub(r"^(!?)\s*(\.?/)?", r"\1/", line).rstrip("/") for line in lines if line[:1] not in "#"]
        patterns = parse_patterns(rooted)
    except (OSError, Invalid):
        return False
    matching = [it for it in patterns if any(it.matches(part, is_directory=True) for part in with_parents(path))]
    return bool(matching) and not matching[-1].is_negated
