import pytest

pytest.register_assert_rewrite("tests.e2e.plane", "tests.e2e.commands", "tests.e2e.separate")
