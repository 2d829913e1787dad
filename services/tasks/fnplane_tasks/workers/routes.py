"""The routes that a task's worker calls."""

from contextlib import suppress
from typing import Annotated
from uuid import UUID

from fastapi import Depends, Path, Request
from pydantic import ValidationError

from fnplane_contracts.assertions import TaskAssertion
from fnplane_contracts.errors import Unauthenticated, Unavailable
from fnplane_contracts.task_reports import MAX_PROGRESS_BYTES, TASK_WORKER_PATH, TaskReport, TaskReportAck
from fnplane_core.clients.icms import AssertionRevocationChecker
from fnplane_core.identity.authenticator import parse_bearer
from fnplane_core.identity.issuers import TokenIssuer
from fnplane_core.service import Guard, get_component, provided, router
from fnplane_tasks.workers.service import TaskReportService

routes = router(TASK_WORKER_PATH)


class WorkerGuard(Guard):
    """Accepts a request with the signed token (an assertion) that `icms` issued for one task's worker."""

    allowed_json_values = MAX_PROGRESS_BYTES  # Any metadata that fits in a progress file must pass.

    async def admit(self, request: Request) -> TaskAssertion:
        token = parse_bearer(request.headers.get("authorization"))
        claims = await get_component(request, TokenIssuer).verify(token)
        with suppress(Unavailable):  # A task must be able to upload its files while `icms` is down.
            await get_component(request, AssertionRevocationChecker).require_unrevoked(token, claims)
        try:
            return TaskAssertion.model_validate(claims.get("assertion"))
        except ValidationError as error:
            raise Unauthenticated("The assertion names no task.") from error

    def owner_of(self, request: Request, caller: TaskAssertion) -> str:
        return f"/tasks/{caller.account}"


WorkerAssertion = Annotated[TaskAssertion, Depends(WorkerGuard())]
ReportServiceDep = Annotated[TaskReportService, provided(TaskReportService)]


@routes.post("/news")
async def hear_from_worker(body: TaskReport, worker: WorkerAssertion, reports: ReportServiceDep) -> TaskReportAck:
    """Report a task's progress or state, and learn whether the task has ended. Repeating a report is safe."""
    return await reports.handle_report(worker, body)


@routes.put("/archives/{archive}", status_code=204)
async def upload_archive(
    archive: Annotated[UUID, Path(description="An id that the worker chooses for the archive.")],
    request: Request,
    worker: WorkerAssertion,
    reports: ReportServiceDep,
) -> None:
    """Upload a zip archive of a task's files.

    Users see the archive as one of the task's results only after the worker sends a progress report with the archive's
    id.
    """
    await reports.store_archive(worker, archive, request.stream())
