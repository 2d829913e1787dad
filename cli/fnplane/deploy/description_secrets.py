"""Finds the values of the secrets that a description file lists, in its `envFile` and in the shell."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from fnplane.deploy.config_file import ConfigFile
from fnplane.deploy.description import FunctionDescription
from fnplane.deploy.env_file import read_env_file
from fnplane.deploy.field_types import is_secret_name
from fnplane.deploy.validation import ConfigError


@dataclass(frozen=True)
class DescribedSecrets:
    values: dict[str, str] = field(repr=False)
    unset: dict[str, str]
    """For each secret without a value, the error message to show if the function does not have it either."""

    @property
    def names(self) -> list[str]:
        return sorted([*self.values, *self.unset])


def find_secrets(
    description: FunctionDescription, config: ConfigFile, env_file: Path | None, shell: Mapping[str, str]
) -> DescribedSecrets:
    """Return a description's secrets: those under `secrets`, or else all that have a value in `envFile`.

    The file wins over the shell, which may have a stale value, or an unrelated variable such as `USER`.
    """
    variables = read_env_file(env_file) if env_file else {}
    in_file = {name: value for name, value in (variables or {}).items() if value.strip()}
    if description.secrets is None:
        if variables is None:  # Deploying without the names would take the variables away from the function.
            advice = "to deploy without it, list the names of the function's secrets under `secrets`"
            raise ConfigError(("envFile",), f"{env_file} does not exist; {advice}")
        _check_names(description, list(in_file), env_file)
        return DescribedSecrets(in_file, {})
    values, unset = {}, {}
    for index, name in enumerate(description.secrets):
        if (value := in_file.get(name) or shell.get(name, "")).strip():
            values[name] = value
        else:
            in_env_file = f"add it to {env_file}{', which does not exist' * (variables is None)}, or " * bool(env_file)
            advice = f"the function has no secret {name} yet; {in_env_file}set the environment variable {name}"
            unset[name] = config.describe(ConfigError(("secrets", index), advice))
    return DescribedSecrets(values, unset)


def _check_names(description: FunctionDescription, names: list[str], env_file: Path | None) -> None:
    for name in names:
        if not is_secret_name(name):
            problem = "cannot be the name of a secret"
        elif not (problem := description.secret_name_problem(name)):
            continue
        advice = "remove it there, or list the names to take from that file under `secrets`"
        raise ConfigError(("envFile",), f"{name} in {env_file} {problem}; {advice}")
