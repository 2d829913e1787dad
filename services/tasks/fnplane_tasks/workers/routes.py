"""The routes that a task's worker calls."""

from contextlib import suppress
from typing import Annotated
from uuid import UUID

from fastapi import Depends, Request
from pydantic import ValidationError

from fnplane_core.clients.tasks import PATH, News, Standing, TaskAssertion
from fnplane_core.errors import Unauthenticated, Unavailable
from fnplane_core.identity.authenticator import bearer_of
from fnplane_core.identity.issuers import Issuer
from fnplane_core.identity.origins import Revocations
from fnplane_core.service import Guard, part, provided, router
from fnplane_tasks.workers.service import Workers

routes = router(PATH)


class WorkerGuard(Guard):
    """Admits an assertion that `icms` obtained for one task."""

    async def admit(self, request: Request) -> TaskAssertion:
        token = bearer_of(request.headers.get("authorization"))
        claims = await part(request, Issuer).verify(token)
        with suppress(Unavailable):  # A task must be able to upload its files while `icms` is down.
            await part(request, Revocations).require_unrevoked(token, claims)
        try:
            return TaskAssertion.model_validate(claims.get("assertion"))
        except ValidationError as error:
            raise Unauthenticated("The assertion names no task.") from error


Worker = Annotated[TaskAssertion, Depends(WorkerGuard())]
TheWorkers = Annotated[Workers, provided(Workers)]


@routes.post("/news")
async def hear_from_worker(body: News, worker: Worker, workers: TheWorkers) -> Standing:
    """Report a task's progress or state, and learn whether the task has ended. Repeating a report is safe."""
    return await workers.hear(worker, body)


@routes.put("/archives/{archive}", status_code=204)
async def upload_archive(archive: UUID, request: Request, worker: Worker, workers: TheWorkers) -> None:
    """Upload a zip archive of a task's files. It becomes a result once a report names it."""
    await workers.receive(worker, archive, request.stream())
