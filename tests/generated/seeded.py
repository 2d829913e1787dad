"""The same examples on every run. `SEED=n` tries others, and `THOROUGH=n` tries n times as many."""

import os

from hypothesis import HealthCheck, seed, settings
from hypothesis.internal.conjecture import providers

# Otherwise it mixes in constants from whichever of our modules happen to be imported, and the seed fixes nothing.
_NO_CONSTANTS = providers.Constants()
providers._get_local_constants = lambda: _NO_CONSTANTS

settings.register_profile("seeded", database=None, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")

seeded = seed(int(os.environ.get("SEED", "0")))
THOROUGH = int(os.environ.get("THOROUGH", "1"))


def examples(count):
    return count * THOROUGH
