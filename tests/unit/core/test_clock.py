"""Tests of measuring the age of a wall-clock timestamp when the clock has jumped."""

import pytest

from fnplane_core.clock import ClockStepLog

DAY = 86400


class FakeMachine:
    def __init__(self):
        self.uptime, self.offset = 0.0, 1e9
        self.log = ClockStepLog(lambda: self.wall, lambda: self.uptime)

    @property
    def wall(self):
        return self.uptime + self.offset

    def age(self, stamp):
        return self.wall - stamp - self.log.stepped_since(stamp)

    def run(self, seconds):
        for _ in range(seconds):
            self.uptime += 1
            self.log.observe()


@pytest.mark.parametrize("steps", [[], [600], [-600], [30 * DAY], [-30 * DAY], [DAY, -DAY], [-600, 600, DAY]])
def test_age_is_the_real_elapsed_time(steps):
    machine = FakeMachine()
    stamps = {machine.wall - 7: -7}
    for step in [0, *steps]:
        machine.offset += step
        machine.run(10)
        stamps[machine.wall] = machine.uptime
        machine.run(10)
    assert [machine.age(stamp) for stamp in stamps] == [machine.uptime - then for then in stamps.values()]


def test_repeated_time_counts_from_its_later_occurrence_and_skipped_time_is_not_adjusted():
    machine = FakeMachine()
    machine.run(100)
    stamp = machine.wall
    machine.run(10)
    machine.offset -= 30
    machine.run(25)
    assert machine.age(stamp) == 5
    machine.offset += DAY
    machine.run(10)
    assert machine.age(machine.wall - DAY / 2) == DAY / 2
