"""The `fnplane task download` command."""

import os
import re
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fnplane.commands import output
from fnplane.commands.common import connect, report
from fnplane.commands.options import argument, flag, option
from fnplane.commands.task_wait import TaskName, poll_until

if TYPE_CHECKING:
    from fnplane.client import Client, Result, Task

_REMAINDER_RESULT, _WORKING_DIR_RESULT = "the-rest", "working-dir"


def download(
    context: typer.Context,
    name: TaskName,
    result: Annotated[
        str | None,
        argument("A result's name or id. Default: the latest that has files, and `working-dir`.", "RESULT"),
    ] = None,
    file: Annotated[
        Path | None, option("The file to create. Default: TASK-ID-RESULT.zip.", "FILE", "--output", "-o")
    ] = None,
    no_wait: Annotated[bool, flag("--no-wait", "Do not wait for an ended task's last files.")] = False,
) -> None:
    """Download a task's result as zip files. If an ended task's files are still being stored, wait for them.

    The result `working-dir` has the files that the task created or changed in its copy of the folder.
    """
    client = connect(context)
    task = client.task(name)
    if task.has_ended and task.results_pending and not no_wait:
        output.print_note(f"Waiting for its last files, which --no-wait skips. {task.results_error or ''}".strip())
        task = poll_until(client, task, until=lambda it: not it.results_pending)
    if not (results := [it for it in client.results(task) if it.download_url]):
        yet = " yet" if task.results_pending else ""
        output.fail(f"{task.name} has no result with files{yet}. {task.results_error or ''}".strip(), 3)
    chosen, *others = _choose(results, result)
    downloads = _with_paths(chosen, file or _default_path(task, chosen[0]))
    for parts in others:
        path = file.with_stem(f"{file.stem}.{result_name(parts[0])}") if file else _default_path(task, parts[0])
        downloads += _with_paths(parts, path)
    written = [str(path) for _, path in downloads]
    if existing := next(filter(os.path.lexists, written), None):
        output.fail(f"{existing} exists. Remove it, or choose another name with --output.")
    for part, path in downloads:
        _download_to(client, part, path)
    report(context, chosen[0].raw | {"file": written[0], "files": written}, f"Wrote {', '.join(written)}.")
    if result is None and len(results) > len(downloads):
        output.print_note(f"It has other results with files, which `fnplane task status {name}` lists.")
    if task.results_pending:
        output.print_note("More results may come.")
    elif task.results_error:
        output.print_note(task.results_error)


def result_name(result: "Result") -> str:
    return result.name.removesuffix(f"_{result.id}")


def _default_path(task: "Task", result: "Result") -> Path:
    """Return a file name that no other task's result has. It includes the task's id, as reruns share a name."""
    name = f"{task.name[:64]}-{output.short_id(task.id)}-{result_name(result)[-128:]}"
    return Path(re.sub(r"[^\w.-]", "_", name) + ".zip")


def _choose(results: list["Result"], wanted: str | None) -> list[list["Result"]]:
    """Return the parts of each result to download. `wanted` is a result's name or id, or None for the default."""
    from fnplane.client.lookup import find_one

    first_parts = [it for it in results if it.part == 1]
    if wanted is None:
        working_dir = [it for it in first_parts if result_name(it) == _WORKING_DIR_RESULT]
        others = [it for it in first_parts if result_name(it) != _WORKING_DIR_RESULT]
        chosen = [*others[-1:], *working_dir[-1:]]
    else:
        chosen = [it for it in first_parts if result_name(it) == wanted][-1:]
    return [_result_parts(first, results) for first in chosen] or [[find_one(results, wanted or "", "result")]]


def _with_paths(parts: list["Result"], file: Path) -> list[tuple["Result", Path]]:
    later = (file.with_stem(f"{file.stem}.{number}") for number in range(2, len(parts) + 1))
    return list(zip(parts, [file, *later], strict=True))


def _result_parts(first: "Result", results: list["Result"]) -> list["Result"]:
    """Return the results that together hold one set of a task's output files, starting from `first`.

    A result is a record that the task reported, with one zip file. Files that do not fit in one zip file continue in
    later results with the same name. Those are looked up in `results`, the list of all the task's results.

    Files that are not yet uploaded when the task exits are stored in results named `the-rest` and `working-dir`. If
    `first` has one of those names, all results with that name are returned.
    """
    # Each pod of a chart uploads its own leftover files, and a later upload holds only what changed.
    if result_name(first) in (_REMAINDER_RESULT, _WORKING_DIR_RESULT):
        return [result for result in results if result_name(result) == result_name(first)]
    later = (result for result in results[results.index(first) + 1 :] if result_name(result) == result_name(first))
    return [first, *takewhile(lambda result: result.part > 1, later)]


def _download_to(client: "Client", result: "Result", file: Path) -> None:
    try:
        with file.open("xb") as stream:
            try:
                stream.writelines(client.download(result))
            except BaseException:
                file.unlink()  # Do not leave a partial file that looks complete.
                raise
    except OSError as error:
        output.fail(f"{file} cannot be written: {error.strerror}.")
