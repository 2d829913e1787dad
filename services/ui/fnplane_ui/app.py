"""Assembles the console's app from its sign-in routes, API proxy and static pages."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from starlette.types import ASGIApp

from fnplane_core.service import Service, Wiring, include
from fnplane_ui import pages, sessions
from fnplane_ui.control_plane import ControlPlaneApi
from fnplane_ui.cookies import CookieJar
from fnplane_ui.oidc import OidcProvider
from fnplane_ui.proxy import ApiProxy
from fnplane_ui.settings import Settings


@asynccontextmanager
async def start(settings: Settings, wiring: Wiring, control_plane: ControlPlaneApi) -> AsyncIterator[ASGIApp]:
    """Start the console, and yield its app. It reaches the API only through `control_plane`."""
    async with Service("ui", settings, wiring) as service:
        cookies = CookieJar(settings.session_secret, settings.public_url)
        app = service.app(
            [sessions.routes],
            [settings, control_plane, cookies, OidcProvider(settings, wiring.http), pages.StaticAssets()],
        )
        for prefix in ("/ui/api", "/ui/call"):
            app.mount(prefix, ApiProxy(control_plane))
        include(app.router, pages.routes)  # Added last, because these routes match every remaining path.
        yield pages.with_security_headers(app)
