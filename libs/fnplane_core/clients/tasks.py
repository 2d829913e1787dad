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
    """From a 0.1 worker: the latest time at which a file in that archive had changed, in nanoseconds."""
    digest: Annotated[Text, Field(max_length=64)] = ""
    """Identifies the files in that archive, as they were."""
    part: Annotated[Integer, Field(ge=1)] = 1
    """Files that do not fit in one archive go on in the next part."""
    is_rest: bool = False
    """The archive holds the files that no report has named, so `percent` is not the task's own word."""


class News(Wire):
    """With no field set, it says only that the worker is there."""

    progress: Progress | None = None
    problem: Annotated[Text, Field(max_length=1000)] | None = None
    lingers: bool = False
    """It has completed, though its instance stays: it runs on after reporting 100, or its files cannot be stored."""
    has_exited: bool = False
    """Its runtime is over, however long its files take to store."""
    has_unstored_files: bool | None = None
    """True when a worker that uploads begins, and False when it has stored the last file."""
    storage_error: Annotated[Text, Field(max_length=1000)] | None = None
    """Why its files cannot be stored just now."""


class Standing(Wire):
    is_final: bool
    is_deleted: bool = False
    """Only this lets a worker give up on the task's files."""
    latest: Progress | None = None
    """Without its metadata."""
    uploaded: dict[str, int] = Field(default_factory=dict)
    """The `as_of` of each name's latest archive."""
    digests: list[str] = Field(default_factory=list)
    """Those of the stored archives. These two fields are for a worker that begins."""
    recorded: UUID | None = None
    """The archive of the news, if it is now among the task's results."""
    most_bytes: int | None = None
    """The size limit of one archive."""


class TaskLink(Client):
    """Its credential is an assertion, which names the task."""

    service = "tasks"

    async def tell(self, news: News) -> Standing:
        return await self._ask(Standing, "POST", f"{PATH}/news", news)

    async def upload(self, archive: UUID, content: AsyncIterable[bytes]) -> None:
        await self._send("PUT", f"{PATH}/archives/{archive}", content=content, deadline=None, timeout=120)
