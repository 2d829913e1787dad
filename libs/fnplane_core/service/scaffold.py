"""Assembles one service from its settings, backends, clients and routes."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cached_property, partial
from pathlib import Path
from typing import Annotated, Any, TypeVar

import httpx2 as httpx
from fastapi import APIRouter, FastAPI
from joserfc.jwk import KeySet
from prometheus_client import CollectorRegistry, ProcessCollector
from pydantic import Field, PositiveInt, SecretStr
from starlette.middleware.cors import CORSMiddleware

from fnplane_contracts.base import Duration
from fnplane_contracts.errors import Misconfigured
from fnplane_contracts.scopes import Scope
from fnplane_contracts.services import SERVICE_SCOPES
from fnplane_core.bus import Bus, Subscription, notices
from fnplane_core.clients.api import AccountsClient
from fnplane_core.clients.apikeys import ApiKeysClient
from fnplane_core.clients.base import ServiceClient
from fnplane_core.clients.credentials import Credential, RenewingCredential
from fnplane_core.files import check_disk_space
from fnplane_core.identity import tokens
from fnplane_core.identity.authenticator import Authenticator
from fnplane_core.identity.external_issuers import ExternalIssuer, TrustedIssuers
from fnplane_core.identity.issuers import TokenIssuer
from fnplane_core.identity.principal import AccountDirectory
from fnplane_core.loops import background
from fnplane_core.server.draining import DrainState
from fnplane_core.server.metrics import MetricsMiddleware
from fnplane_core.service import admin_routes, audit_routes, caller_routes, metrics_routes, openapi, probes, problems
from fnplane_core.service.audit_log import AuditLog, AuditRow
from fnplane_core.service.bodies import VALUES_PER_ITEM, BodyLimits
from fnplane_core.service.budget import process_budget
from fnplane_core.service.deferred_routes import build_later, include
from fnplane_core.service.throttle import Throttle
from fnplane_core.settings import Settings
from fnplane_core.store import Keyspace, Schema, Store
from fnplane_core.vault import Vault

C = TypeVar("C", bound=ServiceClient)


def _is_untraced(scope: Mapping[str, Any]) -> bool:
    """Return whether a request is excluded from automatic tracing.

    Health checks and metrics scrapes are excluded because their spans would be noise. Function calls are excluded
    because the `invocation` service samples and traces them itself. Asset links are excluded because their paths
    contain a secret.
    """
    return bool(
        scope["path"].startswith(
            ("/health", "/ready", "/metrics", "/v2/nvcf/pexec/", "/v2/nvcf/exec/", "/v2/nvcf/asset-content/")
        )
    )


class ServiceSettings(Settings):
    """The settings that all services have."""

    client_secret: SecretStr | None = None
    """The secret with which this service obtains its service tokens.

    Required by `api`, `autoscaler`, `icms`, `invocation` and `tasks`.
    """
    max_body_bytes: PositiveInt = 1024 * 1024
    """The maximum size of a management request's body, in bytes. A larger one gets status 413."""
    max_json_depth: int = Field(64, ge=8, le=128)
    """The maximum nesting depth of a management request's JSON. A deeper one gets status 400."""
    max_json_items: int = Field(2000, ge=2000)
    """The maximum number of items in an array or object of a management request. More get status 400.

    The whole body may have ten times as many values.
    """
    max_body_memory_bytes: int = Field(512 * 1024 * 1024, ge=4 * 1024 * 1024)
    """The memory for all the bodies that one process buffers, in bytes.

    One account can use half of it, and less when others need it. A request that does not fit gets status 429.
    """
    max_management_rate: PositiveInt = 100
    """The management requests per second that an account may send to one replica of a service.

    It may send ten times as many in a burst. Further requests get status 429.
    """
    max_management_concurrency: PositiveInt = 128
    """The management requests that an account may have in progress on one replica of a service. More get status 429."""
    trusted_issuers: TrustedIssuers = Field(default_factory=list)
    """The external token issuers to trust, as a JSON list."""
    allow_plaintext: bool = False
    """Whether to allow traffic without TLS to and from other machines."""
    debug_routes: bool = False
    """Whether to serve the `/debug` profiling routes to admins."""
    metrics_token: Annotated[SecretStr, Field(min_length=16)] | None = None
    """A token that lets a scraper read `/metrics` without an admin token. At least 16 characters."""
    keep_audit_for: Annotated[Duration, Field(ge=timedelta(seconds=1))] = timedelta(days=90)
    """How long `api`, `apikeys`, `icms` and `tasks` keep audit entries, as an ISO 8601 duration."""


@dataclass(frozen=True)
class Wiring:
    """The backends and HTTP client that a process gives its services. Each backend is opened on first use."""

    store: Callable[[], Store]
    bus: Callable[[], Bus]
    vault: Callable[[], Vault]
    http: httpx.AsyncClient
    """An HTTP client that accepts a service's name as a URL's host, as in `http://icms`.

    It sends such a request to that fnplane service. Requests to any other host are sent as usual.
    """
    control_plane_stopping: asyncio.Event = field(default_factory=asyncio.Event)
    """An event that `fnplane up` sets during its shutdown, just before it stops its built-in agent.

    An agent that stops normally tells the control plane that its cluster is going away. The built-in agent skips that
    announcement when this event is set, because the control plane is stopping too. The `icms` service also reads the
    event.
    """
    disks: Sequence[Path] = ()
    """The directories that must have free space for the service to be ready."""
    drain: DrainState = field(default_factory=DrainState)


class Service(AsyncExitStack):
    """Builds one service's clients, background tasks and app, and cleans them up in reverse order on exit.

    The store, bus and vault are supplied in the constructor's `wiring` argument, and this class does not close them.
    The `/ready` route checks the bus if the service uses it. By default, it also checks the store if the service uses
    it. This class never waits for a backend or another service, so services can start in any order.
    """

    def __init__(self, name: str, settings: ServiceSettings, wiring: Wiring, *, alive: str = "UP") -> None:
        super().__init__()
        self.name = name
        self.metrics = CollectorRegistry()
        ProcessCollector(registry=self.metrics)
        self._settings = settings
        self._wiring = wiring
        self._probes = probes.Probes(name, alive)
        for directory in wiring.disks:
            self.add_readiness_check(partial(check_disk_space, directory))
        self.audit_log: AuditLog | None = None
        self.body_budget = process_budget(settings.max_body_memory_bytes)
        self.throttle = Throttle(settings.max_management_rate, settings.max_management_concurrency)

    def keyspace(self, schema: Schema, *, needed: bool = True) -> Keyspace:
        """Return the service's keyspace, which is its set of tables in the store.

        If `needed` is set, the service reports itself ready only while the store is usable.
        """
        keyspace = Keyspace(self._wiring.store(), schema)
        if needed:
            self.add_readiness_check(keyspace.check)
        if AuditRow in schema.records:
            self.audit_log = AuditLog(keyspace, self.name, self._settings.keep_audit_for)
        return keyspace

    @cached_property
    def accounts(self) -> AccountDirectory | None:
        """The object through which this service looks up accounts, or None if it has no need to.

        By default it is a client of the `api` service. The `api` service replaces it with its own implementation, and
        `apikeys` with a client whose token it signs itself.
        """
        return self.client(AccountsClient) if Scope.READ_ACCOUNTS in SERVICE_SCOPES.get(self.name, ()) else None

    @cached_property
    def bus(self) -> Bus:
        bus = self._wiring.bus()

        async def connected() -> None:
            bus.check()

        self.add_readiness_check(connected)
        return bus

    @cached_property
    def vault(self) -> Vault:
        return self._wiring.vault()

    def client(self, kind: type[C]) -> C:
        """Return a client of class `kind` for calling another service. Its requests carry this service's credential."""
        return kind(self._wiring.http, self._credential)

    def authenticator(
        self, *, api_keys: bool, namespace: str = "nvcf", keys: Callable[[], Awaitable[KeySet]] | None = None
    ) -> Authenticator:
        """Return an authenticator that drops cached credentials when the bus reports that they have changed.

        It accepts tokens, and also API keys if `api_keys` is true. An API key has separate permissions for functions
        and for tasks. `namespace` selects which apply: `nvcf` for functions, or `nvct` for tasks.

        The parameter `keys` is a function that returns the public keys for verifying tokens. By default those public
        keys are fetched from the `apikeys` service.
        """
        http, settings = self._wiring.http, self._settings
        issuer = TokenIssuer(tokens.ISSUER, tokens.AUDIENCE, keys or ApiKeysClient(http).signing_keys)
        external_issuers = [
            ExternalIssuer(trusted, http, self.accounts, allow_plaintext=settings.allow_plaintext)
            for trusted in settings.trusted_issuers
        ]
        for token_issuer in (issuer, *external_issuers):
            self.push_async_callback(token_issuer.close)
        key_checker = self.client(ApiKeysClient) if api_keys else None
        accounts = self.accounts if api_keys else None
        authenticator = Authenticator(issuer, external_issuers, key_checker, namespace, accounts)
        self.push_async_callback(authenticator.close)
        if api_keys:
            self.hold(notices.KEY_CHANGED.listen(self.bus, authenticator.forget_key))
        if api_keys or (external_issuers and self.accounts):
            self.hold(notices.ACCOUNT_DELETED.listen(self.bus, authenticator.forget_account))
        if external_issuers and self.accounts:
            self.hold(notices.CLIENTS_CHANGED.listen(self.bus, lambda _: authenticator.forget_external_tokens()))
        return authenticator

    def notary(self, audience: str) -> TokenIssuer:
        """Return a verifier of assertions, which are signed tokens that each grant one narrow right.

        It accepts only assertions whose `aud` claim contains `audience`.
        """
        notary = TokenIssuer(tokens.ASSERTION_ISSUER, audience, ApiKeysClient(self._wiring.http).signing_keys)
        self.push_async_callback(notary.close)
        return notary

    def add_readiness_check(self, check: Callable[[], Awaitable[object]]) -> None:
        self._probes.checks.append(check)

    def hold(self, subscription: Subscription) -> None:
        """Keep a bus subscription active until the service exits, and then cancel it."""
        self.callback(subscription.cancel)

    async def run(self, *work: Coroutine[Any, Any, object]) -> None:
        """Run coroutines in the background until the service exits."""
        await self.enter_async_context(background(*work))

    def app(
        self,
        routers: Iterable[APIRouter] = (),
        components: Iterable[object] = (),
        *,
        cors: Mapping[str, Any] | None = None,
    ) -> FastAPI:
        """Build the service's FastAPI app.

        `components` are the objects that route handlers need. A handler gets one by declaring the dependency
        `provided(ItsClass)`. If `cors` is given, browsers on any origin may call the routes, and `cors` holds further
        options for Starlette's CORS middleware.
        """
        app = FastAPI(
            title=f"fnplane {self.name}",
            version=probes.VERSION,
            openapi_url="/v3/openapi",
            docs_url=None,
            redoc_url=None,
            redirect_slashes=False,
            telemetry={"logs": False, "metrics": False, "operation_spans": False, "exclude": _is_untraced},
        )
        settings = self._settings
        items, values = settings.max_json_items, settings.max_json_items * VALUES_PER_ITEM
        limits = BodyLimits(settings.max_body_bytes, settings.max_json_depth, items, values, self.body_budget)
        metrics = metrics_routes.MetricsSource(self.metrics, self._settings.metrics_token)
        app.state.components = {
            type(component): component for component in (self._probes, metrics, limits, self.throttle, *components)
        }
        if Authenticator not in app.state.components:
            app.state.components[Authenticator] = self.authenticator(api_keys=False)
        for router in (probes.routes, metrics_routes.routes, *routers):
            include(app.router, router)
        if self.audit_log:
            app.state.components[AuditLog] = self.audit_log
            include(app.router, audit_routes.routes)
        if root := admin_routes.API_ROOTS.get(self.name):
            app.state.accounts = self.accounts
            include(app.router, caller_routes.router_under(root))
            admin_routes.install(app, root)
        if self._settings.debug_routes:
            from fnplane_core.service import debug

            include(app.router, debug.routes)
        build_later(app.router)
        problems.install(app)
        openapi.install(app)
        app.add_middleware(MetricsMiddleware, self.metrics)
        if cors is not None:
            app.add_middleware(CORSMiddleware, allow_origins=["*"], allow_methods=["*"], allow_headers=["*"], **cors)
        return app

    @cached_property
    def _credential(self) -> Credential:
        secret = self._settings.client_secret
        if secret is None:
            raise Misconfigured(f"FNPLANE_CLIENT_SECRET: {self.name} needs its secret to call other services.")
        return RenewingCredential(partial(ApiKeysClient(self._wiring.http).service_token, self.name, secret))
