"""Submits a rollout, and prints its progress until it has ended."""

import time
from collections.abc import Callable
from typing import Any

from fnplane import client
from fnplane.deploy.preparation import PreparedDeploy
from fnplane.deploy.progress import ProgressReporter

_LOG_WAIT_AFTER_SECONDS = 2


def submit(
    api: client.Client, request: dict[str, Any], idempotency_key: str | None, progress: ProgressReporter
) -> client.Rollout:
    """Start a rollout, after waiting for any other that is in progress, and print what it sets out to do."""
    announced = set[str]()

    def announce(other: client.Rollout) -> None:
        if other.id not in announced and not other.is_settled:
            announced.add(other.id)
            progress.print_line(
                f"Waiting for rollout {other.id} of {other.name}, which {other.started_by} started. "
                f"`fnplane rollout abandon {other.name}` undoes that one.",
                "yellow",
            )

    rollout = api.start_rollout(request, idempotency_key, on_wait=announce)
    for warning in rollout.warnings:
        progress.print_line(warning, "yellow")
    if rollout.ended_at and rollout.events:
        ended = f"{rollout.ended_at:%Y-%m-%d %H:%M:%S %Z}"
        progress.print_line(f"Rollout {rollout.id} had this key, and ended at {ended}. This is its record:", "yellow")
    elif rollout.status == "RUNNING" and rollout.steps:
        progress.print_line(rollout.message, "bold")
    return rollout


def submit_deploy(
    api: client.Client, prepared: PreparedDeploy, idempotency_key: str | None, progress: ProgressReporter
) -> client.Rollout:
    """Start a deploy, and share the function if the user's file asks for that. A new function exists only then."""
    rollout = submit(api, prepared.request, idempotency_key, progress)
    if parties := prepared.authorized_parties:
        try:
            api.share(rollout.function_id, parties)
        except client.Error as error:
            raise type(error)(f"The deploy goes on, but {rollout.name} was not shared. {error}") from error
        progress.print_line(f"Shared with {', '.join(parties)}.")
    return rollout


def follow(
    api: client.Client,
    rollout: client.Rollout,
    progress: ProgressReporter,
    *,
    after_event: int = 0,
    on_poll: Callable[[client.Rollout], None] = lambda _: None,
) -> client.Rollout:
    """Print a rollout's events until it is settled, and return it. Raise `RolloutFailed` unless it has succeeded."""
    step_started_at, logged_wait = time.monotonic(), None

    def show(latest: client.Rollout) -> None:
        nonlocal after_event, step_started_at, logged_wait
        for event in (event for event in latest.events if event.number > after_event):
            after_event = event.number
            _print_event(event, progress)
            if event.reason in ("Step", "Canary"):
                step_started_at = time.monotonic()
        seconds, waiting_for = time.monotonic() - step_started_at, latest.waiting_for
        set_status(f"  {waiting_for}, after {seconds:.0f} s" if waiting_for else " ")
        if not progress.is_terminal and waiting_for not in (None, logged_wait) and seconds > _LOG_WAIT_AFTER_SECONDS:
            progress.print_line(f"    {(logged_wait := waiting_for)}")
        on_poll(latest)

    try:
        with progress.status_line() as set_status:
            return api.wait_for_rollout(rollout, show)
    except (KeyboardInterrupt, client.Unavailable, client.Unreachable, client.TimedOut):
        progress.print_line(f"The rollout goes on. `fnplane rollout follow {rollout.name}` shows it again.", "yellow")
        raise


def _print_event(event: client.RolloutEvent, progress: ProgressReporter) -> None:
    match event.reason:
        case "Step":
            progress.print_line(f"  {event.message}")
        case "Canary":
            progress.print_line(event.message)
        case "Undoing" | "Warning":
            progress.print_line(event.message, "red" if event.reason == "Undoing" else "yellow")
        case "NoVerdict":  # The command's result says the same.
            pass
        case _:
            progress.print_line(f"    {event.reason}: {event.message}", "dim")
