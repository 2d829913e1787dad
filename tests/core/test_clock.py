"""Tests of measuring the age of a wall-clock timestamp across steps of that clock."""

import pytest

from fnplane_core.clock import StepLog

DAY = 86400


class Machine:
    def __init__(self):
        self.uptime, self.offset = 0.0, 1e9
        self.log = StepLog(lambda: self.wall, lambda: self.uptime)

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
def test_an_age_is_the_time_that_has_really_passed(steps):
    machine = Machine()
    stamps = {machine.wall - 7: -7}
    for step in [0, *steps]:
        machine.offset += step
        machine.run(10)
        stamps[machine.wall] = machine.uptime
        machine.run(10)
    assert [machine.age(stamp) for stamp in stamps] == [machine.uptime - then for then in stamps.values()]


def test_a_time_that_was_shown_twice_counts_from_the_later_and_one_that_was_never_shown_as_it_reads():
    machine = Machine()
    machine.run(100)
    stamp = machine.wall
    machine.run(10)
    machine.offset -= 30
    machine.run(25)
    assert machine.age(stamp) == 5
    machine.offset += DAY
    machine.run(10)
    assert machine.age(machine.wall - DAY / 2) == DAY / 2
