"""The start-up of the console."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from starlette.types import ASGIApp

from fnplane_core.service import Service, Wiring
from fnplane_ui import pages, sessions
from fnplane_ui.cookies import Cookies
from fnplane_ui.oidc import Provider
from fnplane_ui.plane import Plane
from fnplane_ui.relay import Relay
from fnplane_ui.settings import Settings


@asynccontextmanager
async def start(settings: Settings, wiring: Wiring, plane: Plane) -> AsyncIterator[ASGIApp]:
    """Start the console, and yield its app. It reaches the API only through `control_plane`."""
    async with Service("ui", settings, wiring) as service:
        cookies = Cookies(settings.session_secret, settings.public_url)
        app = service.app([sessions.routes], [settings, plane, cookies, Provider(settings, wiring.http), pages.Files()])
        for prefix in ("/ui/api", "/ui/call"):
            app.mount(prefix, Relay(plane))
        app.include_router(pages.routes)  # Added last, because these routes match every remaining path.
        yield pages.guarded(app)
