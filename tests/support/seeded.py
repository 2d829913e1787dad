"""Provides the decorator `seeded`, which makes a Hypothesis test try the same examples on every run.

The environment variable `SEED=n` selects other examples. `THOROUGH=n` tries n times as many, in tests that get their
number of examples from `examples()`.
"""

import os

from hypothesis import HealthCheck, seed, settings
from hypothesis.internal.conjecture import providers

# Hypothesis otherwise mixes in constants from whichever project modules are imported, so the seed would not fix the
# examples.
_NO_CONSTANTS = providers.Constants()
providers._get_local_constants = lambda: _NO_CONSTANTS

settings.register_profile("seeded", database=None, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")

seeded = seed(int(os.environ.get("SEED", "0")))
THOROUGH = int(os.environ.get("THOROUGH", "1"))


def examples(count):
    return count * THOROUGH
