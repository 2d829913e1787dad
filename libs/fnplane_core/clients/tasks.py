"""What a task's worker and `tasks` say to each other. A plane serves the workers of the release before."""

from collections.abc import AsyncIterable
from typing import Annotated
from uuid import UUID

from pydantic import Field, JsonValue

from fnplane_core.clients.base import Client
from fnplane_core.wire import Integer, Text, Wire

AUDIENCE = "nvct-api"
PATH = "/v1/nvct/worker"
PROGRESS_BYTES = 64 * 1024

Percent = Annotated[int, Field(ge=0, le=100)]


class TaskAssertion(Wire):
    account: str
    task_id: UUID


class Progress(Wire):
    percent: Percent
    name: Annotated[Text, Field(max_length=256)] = ""
    metadata: dict[str, JsonValue] = Field(default_factory=dict)
    archive: UUID | None = None
    """What has been uploaded for it."""
    as_of: Integer = 0
    """The latest time at which a file in that archive had changed, in the nanoseconds of the task's own disk."""


class News(Wire):
    """With no field set, it says only that the worker is there."""

    progress: Progress | None = None
    problem: Annotated[Text, Field(max_length=1000)] | None = None
    lingers: bool = False
    """It has reported 100 and has not exited, and all that it has written has been told."""


class Standing(Wire):
    is_final: bool
    latest: Progress | None = None
    """Without its metadata."""
    uploaded: dict[str, int] = Field(default_factory=dict)
    """The `as_of` of each name's latest archive."""


class TaskLink(Client):
    """Its credential is an assertion, which names the task."""

    service = "tasks"

    async def tell(self, news: News) -> Standing:
        return await self._ask(Standing, "POST", f"{PATH}/news", news)

    async def upload(self, archive: UUID, content: AsyncIterable[bytes]) -> None:
        await self._send("PUT", f"{PATH}/archives/{archive}", content=content, deadline=None, timeout=120)
