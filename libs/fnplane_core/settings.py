"""Settings come from `FNPLANE_<NAME>` variables, and a command's options outrank them."""

from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict, SettingsError

from fnplane_core.errors import Misconfigured

PREFIX = "FNPLANE_"


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix=PREFIX, env_ignore_empty=True, frozen=True, hide_input_in_errors=True)


S = TypeVar("S", bound=Settings)


def load(kind: type[S], **options: Any) -> S:
    """Read the settings. An option of None was not given."""
    try:
        return kind(**{name: value for name, value in options.items() if value is not None})
    except ValidationError as error:
        first = error.errors()[0]
        setting = "".join(f"{PREFIX}{str(name).upper()}: " for name in first["loc"][:1])
        raise Misconfigured(setting + first["msg"].removeprefix("Value error, ")) from None
    except SettingsError as error:
        name = str(error).split('"')[1]
        raise Misconfigured(f"{PREFIX}{name.upper()}: must be valid JSON") from None
