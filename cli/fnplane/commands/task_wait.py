"""Waits for a task, and tells the user how it is doing and how it ended."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import typer

from fnplane.commands import output
from fnplane.commands.common import list_or_empty, wants_json
from fnplane.commands.options import argument
from fnplane.commands.output import short_id

if TYPE_CHECKING:
    from fnplane.client import Client, Event, Task

TaskName = Annotated[str, argument("The task's id or name. A name selects the newest task that has it.", "TASK")]

_MAX_OUTAGE_SECONDS = 120
# These repeat the task's status, or are worded for a function.
_HIDDEN_REASONS = {"ScaledUp", "ScaledDown", "Started", "Ready", "Terminating", "Stopped"}
_REASONS_IN_HEALTH_INFO = {"Unplaced", "Failed"}


def poll_until(client: "Client", task: "Task", until: Callable[["Task"], bool]) -> "Task":
    """Poll a task until `until(task)` is true, and return the task.

    While the task is queued, print why it waits, and its instance's events, such as the progress of a download. Keep
    polling through a short outage, such as a restart of the control plane.
    """
    from fnplane.client import Unavailable, Unreachable

    pause, last_success_at, printed = 0.05, time.monotonic(), set[str]()
    while not until(task):
        time.sleep(pause := min(2, pause * 1.5))
        try:
            latest = client.task(task.id)
            events = instance_events(client, task) if task.status == "QUEUED" else []
        except (Unavailable, Unreachable):
            if time.monotonic() - last_success_at > _MAX_OUTAGE_SECONDS:
                raise
            continue
        previous, task, last_success_at = task, latest, time.monotonic()
        for event in events:
            if event.reason not in _REASONS_IN_HEALTH_INFO and repr(event) not in printed:
                printed.add(repr(event))
                output.print_note(describe_event(event))
        if task.trouble and task.trouble != previous.trouble and not task.has_ended:
            output.print_note(f"Waiting. {task.trouble.error}")
        if task.results_pending and task.results_error not in (None, previous.results_error):
            output.print_note(f"Its files cannot be stored yet. {task.results_error}")
    return task


def wait_and_report(context: typer.Context, client: "Client", task: "Task") -> None:
    """Wait for a task to end, and print its outcome and how to get its files. Fail unless it completed."""
    task = poll_until(client, task, until=lambda it: it.has_ended)
    if wants_json(context):
        output.print_json(task.raw)
    outcome = summary(task)
    if _may_have_files(client, task):
        outcome += f"\nTo get its files, run `fnplane task download {short_id(task.id)}`."
    if task.status != "COMPLETED":
        output.fail(outcome)
    output.print_note(outcome)


def _may_have_files(client: "Client", task: "Task") -> bool:
    from fnplane.client import Error

    with suppress(Error):  # The exit code must depend only on the task.
        return task.results_pending or any(result.download_url for result in client.results(task))
    return False


def instance_events(client: "Client", task: "Task") -> "list[Event]":
    """List what has happened to a task's instance, oldest first. The list is empty if the credential may not see it."""
    from fnplane.client import Event

    events = list_or_empty(lambda: client.request("GET", f"/v1/nvct/tasks/{task.id}/instance-events")["events"])
    return [event for event in map(Event.of, events) if event.reason not in _HIDDEN_REASONS]


def describe_event(event: "Event") -> str:
    """Return an event's text, without the error or the log that the task's summary shows."""
    if event.reason:
        return f"{event.reason}: {event.message.partition(' Last log lines:')[0]}"
    return event.message.partition(" with error")[0]


def format_progress(task: "Task") -> str | None:
    return None if task.percent_complete is None else f"{task.percent_complete}%"


def summary(task: "Task") -> str:
    progress = f", {format_progress(task)} done" if task.percent_complete and task.status != "COMPLETED" else ""
    sentences = [
        f"{task.name} ({short_id(task.id)}) is {task.status}{progress}.",
        "Its last files are still to be stored." if task.has_ended and task.results_pending else None,
        task.results_error,
        task.trouble.error if task.trouble else None,
    ]
    return " ".join(filter(None, sentences))
