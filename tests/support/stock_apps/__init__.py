"""Web apps and clients that know nothing of fnplane. They run in the environment of `tests.support.web`."""
