"""Generates the settings page from the settings classes and the docstrings of their fields."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from pydantic import TypeAdapter
from pydantic.fields import FieldInfo

import fnplane_api.app
import fnplane_apikeys.app
import fnplane_autoscaler.settings
import fnplane_ess.app
import fnplane_icms.app
import fnplane_invocation.app
import fnplane_reval.app
import fnplane_tasks.app
import fnplane_ui.settings
from docs.generate.markdown import bullets, escape, page, paragraph
from fnplane.admin.backup.settings import BackupSettings
from fnplane.admin.cluster.install import InstallSettings
from fnplane.admin.cluster.register import RegisterSettings
from fnplane.admin.migrate import MigrateSettings
from fnplane_agent.settings import HostAgentSettings
from fnplane_core.clients.settings import ClientSettings
from fnplane_core.docstrings import attribute_docstring
from fnplane_core.service.logs import LogSettings
from fnplane_core.service.scaffold import ServiceSettings
from fnplane_core.settings import PREFIX, Settings
from fnplane_core.telemetry import TelemetrySettings
from fnplane_launcher.backends import BackendSettings
from fnplane_launcher.cluster.agent import HostCommandSettings
from fnplane_launcher.control_plane.serve import ServeSettings
from fnplane_launcher.control_plane.up import UpSettings
from fnplane_launcher.network import ListenSettings


@dataclass(frozen=True)
class Section:
    """A section of the manual's settings page, which lists the fields of some settings classes.

    If a class inherits a field from a base class that the page also lists, the field appears only under the base class.
    """

    title: str
    note: str
    classes: tuple[type[Settings], ...]


SECTIONS = (
    Section(
        "Logs and outbound connections",
        "`up`, `serve`, `agent`, `backup` and `restore` read these. `migrate` and `cluster register` read only "
        "`FNPLANE_CA_FILE` and `FNPLANE_ALLOW_PLAINTEXT`.",
        (TelemetrySettings, ClientSettings),
    ),
    Section("Listening", "`up` and `serve` read these.", (ListenSettings,)),
    Section("Backends", "`up`, `serve`, `migrate`, `backup` and `restore` read these.", (BackendSettings,)),
    Section(
        "`fnplane up`",
        '`up` also reads the settings of each service, and those under "Instances on a host". It generates the '
        "services' secrets and bus settings itself.",
        (UpSettings,),
    ),
    Section(
        "`fnplane serve`",
        "`serve` also reads the settings of its service. `fnplane generate-secrets` creates the secrets among them.",
        (ServeSettings,),
    ),
    Section("Every service", "Each service reads these, and so does an agent.", (ServiceSettings,)),
    Section("`api` and `tasks`", "", (LogSettings,)),
    Section("`api`", "", (fnplane_api.app.Settings,)),
    Section("`apikeys`", "", (fnplane_apikeys.app.Settings,)),
    Section("`autoscaler`", "", (fnplane_autoscaler.settings.Settings,)),
    Section("`ess`", "", (fnplane_ess.app.Settings,)),
    Section("`icms`", "", (fnplane_icms.app.Settings,)),
    Section("`invocation`", "", (fnplane_invocation.app.Settings,)),
    Section("`reval`", "", (fnplane_reval.app.Settings,)),
    Section("`tasks`", "", (fnplane_tasks.app.Settings,)),
    Section("`ui`", "", (fnplane_ui.settings.Settings,)),
    Section("Instances on a host", "`up` and `agent` read these.", (HostAgentSettings,)),
    Section(
        "`fnplane agent`",
        "On Kubernetes, the operator sets the agent's settings from the [`NVCFBackend`](../how-to/kubernetes.md).",
        (HostCommandSettings,),
    ),
    Section("`fnplane backup` and `restore`", "", (BackupSettings,)),
    Section("`fnplane migrate`", "", (MigrateSettings,)),
    Section("`fnplane cluster register`", "", (RegisterSettings,)),
    Section(
        "`fnplane cluster install`", "`cluster uninstall` reads only the context and the wait.", (InstallSettings,)
    ),
)

_INTRODUCTION = """
This page lists the settings of fnplane's processes. Give each as an environment variable, or as a file in the
directory `FNPLANE_SECRETS_DIR`. The file's name is the variable's, in lower case:

```sh
FNPLANE_PORT=9000 FNPLANE_KEEP_LOGS_FOR=P30D fnplane up
FNPLANE_SECRETS_DIR=/etc/fnplane/api fnplane serve api    # reads /etc/fnplane/api/fnplane_client_secret
```

A [command's option](commands.md) overrides a variable, which overrides a file. An empty variable counts as unset. An
invalid value stops start-up, with a message that names the setting. Defaults are in parentheses. Write sizes as a
number of bytes, and durations in ISO 8601, such as `PT5M` or `P7D`, unless the name ends in `SECONDS`.
"""
_OTHER_VARIABLES = """
## The command and the Python client

The commands that call a control plane, and the Python client, read only these variables, and no secrets directory.
[Log in and use the command](../how-to/command.md) says which one wins.

- `FNPLANE_SERVER`: The control plane's URL.
- `FNPLANE_PLANE`: The saved context to use.
- `FNPLANE_DATA_DIR`: The data directory of the local `fnplane up` to use.
- `FNPLANE_TOKEN`: A token or an API key.
- `FNPLANE_BOOTSTRAP_SECRET`: The bootstrap secret, which is exchanged for an admin token.
- `FNPLANE_ACCOUNT`: The account that an admin acts for.
- `FNPLANE_CA_FILE`: A PEM file of CA certificates to trust instead of the system's.
- `FNPLANE_ALLOW_PLAINTEXT` (`false`): Whether to send credentials to another machine without TLS.

## Other variables

- `FNPLANE_COMMIT` (`unknown`): The commit that `/info` reports.
- `DOCKER_HOST`: The `unix://` socket of the container engine. The default is Docker's or Podman's usual socket.
- `OTEL_EXPORTER_OTLP_ENDPOINT`: Where to send traces. Without it, nothing is traced.

## Fixed limits

No setting changes the limit of 64 KiB on headers. A call that exceeds it gets status 431, and a function's response
that exceeds it becomes a 500. The other fixed limits are on the page of the feature that they apply to.
"""
_SIZE_UNITS = {"TiB": 2**40, "GiB": 2**30, "MiB": 2**20, "KiB": 2**10}


def render() -> str:
    blocks = [
        block
        for section in SECTIONS
        for block in (f"## {section.title}", paragraph(section.note), bullets(_entries(section)))
    ]
    return page("Settings", _INTRODUCTION, *blocks, _OTHER_VARIABLES)


def _entries(section: Section) -> Iterator[str]:
    for settings_class in section.classes:
        for name, field in settings_class.model_fields.items():
            if not _is_listed_elsewhere(settings_class, name):
                default = _default(name, field)
                description = attribute_docstring(settings_class, name)
                if not description:
                    raise ValueError(f"{settings_class.__module__}.{settings_class.__name__}.{name} needs a docstring.")
                yield f"`{PREFIX}{name.upper()}`{default and f' ({default})'}: {escape(description)}"


def _is_listed_elsewhere(settings_class: type[Settings], name: str) -> bool:
    """Return whether the manual already lists the setting `name` under a base class of `settings_class`.

    The result is False if `settings_class` gives the setting a different description.
    """
    bases = [
        base
        for section in SECTIONS
        for base in section.classes
        if base is not settings_class and issubclass(settings_class, base)
    ]
    return any(
        name in base.model_fields and attribute_docstring(base, name) == attribute_docstring(settings_class, name)
        for base in bases
    )


def _default(name: str, field: FieldInfo) -> str:
    """Return a setting's default, formatted as a user would write it.

    Return "" if the default is empty or is computed at run time, and "required" if the setting has no default.
    """
    if field.is_required():
        return "required"
    value: Any = field.default
    if field.default_factory or value in (None, "", (), frozenset()):
        return ""
    if name.endswith("_bytes"):
        return next((f"{value // size} {unit}" for unit, size in _SIZE_UNITS.items() if value % size == 0), str(value))
    match value:
        case bool():
            value = str(value).lower()
        case timedelta():
            value = TypeAdapter(timedelta).dump_python(value, mode="json")
        case frozenset() | tuple():
            value = ",".join(sorted(map(str, value)))
    return f"`{value}`"
