"""Loads settings from `FNPLANE_<NAME>` environment variables. Command-line options override them.

If a setting has neither an option nor a variable, it is read from the file `fnplane_<name>`, if that exists, in the
directory that `FNPLANE_SECRETS_DIR` names.
"""

import os
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_settings import BaseSettings, PydanticBaseSettingsSource, SettingsConfigDict, SettingsError

from fnplane_contracts.errors import Misconfigured

PREFIX = "FNPLANE_"


class Settings(BaseSettings):
    """The base class of settings, which are read from environment variables.

    An empty variable counts as unset. Validation errors do not quote the invalid value, because it may be a secret.
    """

    model_config = SettingsConfigDict(
        env_prefix=PREFIX, env_ignore_empty=True, frozen=True, hide_input_in_errors=True, defer_build=True
    )

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        """Leave out the source for `.env` files, which inspects every field although no such file is read."""
        return init_settings, env_settings, file_secret_settings


def split_commas(value: Any) -> Any:
    """Split a comma-separated string into a list. Use it as a `BeforeValidator` for a list that is not JSON."""
    return [entry.strip() for entry in value.split(",") if entry.strip()] if isinstance(value, str) else value


S = TypeVar("S", bound=Settings)


def load(kind: type[S], **options: Any) -> S:
    """Load a settings class, with `options` as overrides. An option of None counts as not given.

    Raises `Misconfigured` with a message that names the first invalid setting.
    """
    secrets_dir = os.getenv(f"{PREFIX}SECRETS_DIR") or None
    if secrets_dir and not (Path(secrets_dir).is_dir() and os.access(secrets_dir, os.R_OK | os.X_OK)):
        raise Misconfigured(f"{PREFIX}SECRETS_DIR: {secrets_dir} is not a directory that can be read.")
    try:
        return kind(_secrets_dir=secrets_dir, **{name: value for name, value in options.items() if value is not None})
    except ValidationError as error:
        first_error = error.errors()[0]
        setting = "".join(f"{PREFIX}{str(name).upper()}: " for name in first_error["loc"][:1])
        nested_path = "".join(f"{name}: " for name in first_error["loc"][1:] if isinstance(name, str))
        raise Misconfigured(setting + nested_path + first_error["msg"].removeprefix("Value error, ")) from None
    except SettingsError as error:
        name = str(error).split('"')[1]
        raise Misconfigured(f"{PREFIX}{name.upper()}: must be valid JSON") from None
