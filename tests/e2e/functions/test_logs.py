"""Tests of reading and following the logs of functions and tasks."""

import shlex
import sys
from datetime import UTC, datetime
from itertools import pairwise

import pytest

from tests.support.commands import Up
from tests.support.live_files import contents
from tests.support.logs import (
    PROGRESS_BAR_PROGRAM,
    check_prints_and_progress_bar,
    follow_logs,
    log_lines,
    logs_path,
    read_logs,
)
from tests.support.otlp import OtlpSink, add_telemetry, telemetry_refs
from tests.support.plane import PROBE, bearer, ok, refused
from tests.support.tasks import Task
from tests.support.waiting import until


def chatty_function(plane):
    """Register a test function that prints one line on stdout and one on stderr before it starts serving."""
    command = f"echo hello; echo trouble >&2; exec {shlex.join([sys.executable, '-S', str(PROBE)])}"
    return plane.probe(containerArgs=shlex.join(["sh", "-c", command]))


@pytest.mark.also_distributed
def test_follower_gets_lines_of_every_instance_and_a_dead_instances_lines_are_kept(plane):
    function, key = chatty_function(plane), plane.key("list_functions_details")
    assert read_logs(plane, function) == []
    with follow_logs(plane, function, bearer(key["value"])) as follower:
        function.deploy()
        (first,) = (instance["instanceId"] for instance in function.instances())
        function.call("/crash")
        until(lambda: len(follower.entries) == 5)
        assert log_lines(follower.entries) == ["hello", "trouble", "out of cheese", "hello", "trouble"]
        assert [entry["instanceId"] == first for entry in follower.entries] == [True] * 3 + [False] * 2
        function.undeploy()
        assert plane.http.delete(f"/v1/keys/{key['id']}", headers=key["headers"]).is_success
        follower.until_stream_ends()

    until(lambda: not function.instances())
    entries = read_logs(plane, function)
    assert entries == follower.entries
    assert {tuple(entry) for entry in entries} == {("time", "instanceId", "line")}
    assert [read_logs(plane, function, tail=count) for count in (0, 3)] == [[], entries[2:]]
    assert read_logs(plane, function, since=entries[2]["time"]) == entries[3:]
    assert read_logs(plane, function, since="0001-01-01T00:00:00+23:00") == entries
    assert read_logs(plane, function, since="9999-12-31T23:59:59-23:00") == []
    for name, wrong in [("tail", -1), ("tail", 10_001), ("tail", "all"), ("follow", "maybe"), ("since", "2026-01-01")]:
        refused(plane.http.get(logs_path(function), params={name: wrong}), 400, name)
    refused(
        plane.http.get(logs_path(function), headers=bearer(plane.key("invoke_function")["value"])),
        403,
        "This needs the scope list_functions_details or deploy_function",
    )


@pytest.mark.also_distributed
def test_task_log_stream_has_real_timestamps_decodes_any_bytes_and_ends_with_the_task(plane):
    program = """
print(time.time(), flush=True)
wait("go")
for number in range(3000):
    print(number)
sys.stdout.flush()
sys.stdout.buffer.write(b'\\xff\\x00"\\x1b[2J\\r\\n' + "\\u20ac".encode() * 20_000 + "\\nno\\u2028newline".encode())
"""
    task = Task.process(plane, program)
    with follow_logs(plane, task) as follower:
        (first,) = until(lambda: follower.entries)
        assert float(first["line"]) - 0.001 <= datetime.fromisoformat(first["time"]).timestamp()
        assert datetime.fromisoformat(first["time"]) <= datetime.now(UTC)
        task.touch("go")
        follower.until_stream_ends()
    assert follower.ended_cleanly
    lines = log_lines(follower.entries)
    assert lines[1:3002] == [*map(str, range(3000)), '\ufffd\0"\x1b[2J']
    assert ("".join(lines[3002:-1]), len(lines[3002:-1]), lines[-1]) == ("€" * 20_000, 4, "no\u2028newline")
    assert read_logs(plane, task, tail=10_000) == follower.entries
    assert read_logs(plane, task) == follower.entries[-1000:]


def test_a_plain_print_shows_at_once_and_a_progress_bar_by_its_latest_state(plane):
    check_prints_and_progress_bar(plane, Task.process(plane, PROGRESS_BAR_PROGRAM), lambda task: task.touch("go"))


def test_a_function_can_keep_its_buffering(plane):
    function = plane.probe(environment={"PYTHONUNBUFFERED": "0"}).deploy()
    assert ok(function.call())["environment"]["PYTHONUNBUFFERED"] == "0"


def test_secrets_are_masked_in_every_output_even_after_rotation_and_restart(tmp_path):
    program = """
def secrets():
    return json.load(open(os.environ["SECRETS_PATH"]))
first = secrets()
print(first["PEM"], first["CLOUD"], open(os.environ["ACCOUNTS_SECRETS_PATH"]).read())
while secrets() == first:
    time.sleep(0.02)
mark("rotated")
wait("go")
for padding in range(16_330, 16_390, 5):
    print("." * padding + first["TOKEN"])
sys.exit(f"Neither {first['TOKEN']} nor {secrets()['TOKEN']} works")
"""
    values = {"TOKEN": "hush-old-hush", "PEM": "hush-one\nhush-two", "CLOUD": {"keys": ['hush-"é\\']}}
    with OtlpSink() as sink, Up(tmp_path, allowed_hosts="127.0.0.1") as up:
        telemetries = telemetry_refs(telemetry := add_telemetry(up.plane, sink.url))
        secrets = [{"name": name, "value": value} for name, value in values.items()]
        task = Task.process(up.plane, program, secrets=secrets, telemetries=telemetries)
        until(lambda: read_logs(up.plane, task))
        rotation = {"secrets": [{"name": "TOKEN", "value": "hush-new-hush"}]}
        ok(up.plane.http.put(f"/v1/nvct/secrets/tasks/{task.id}", json=rotation), 204)
        until(lambda: task.marks("rotated"))
        up.stop()
        task.touch("go")
        up.start()

        assert task.error().endswith("...***\nNeither *** nor *** works")
        lines = log_lines(read_logs(up.plane, task))
        assert lines[:2] == ["***", f'''*** {{'keys': ['***']}} {{"{telemetry["name"]}": "***"}}''']
        assert "".join(lines[2:]).replace(".", "") == "***" * 12 + "Neither *** nor *** works"
        assert set(sink.lines(task)) == set(lines)
        until(lambda: not list(up.data_dir.glob("instances/*")))
        up.stop()
        assert "hush" not in up.output
        assert not [path for path in up.data_dir.rglob("*") if path.is_file() and b"hush" in path.read_bytes()]


def test_log_flood_drops_lines_with_a_marker_and_keeps_the_last_ones(plane):
    task = Task.process(plane, "for number in range(400_000): print(number)")
    task.until("COMPLETED")
    until(lambda: log_lines(read_logs(plane, task, tail=1)) == ["399999"])
    entries = read_logs(plane, task, tail=10_000)
    assert log_lines(entries[-300:]) == [str(number) for number in range(399_700, 400_000)]
    assert any(entry.get("dropped") and "dropped" in entry["line"] for entry in entries)
    for before, after in pairwise(entries):
        assert "dropped" in before | after or int(after["line"]) == int(before["line"]) + 1


@pytest.mark.real
def test_follower_does_not_delay_shutdown_of_the_gateway_or_a_replica(distributed):
    function = distributed.plane.probe()
    for daemons in (distributed.replicas["gateway"], distributed.replicas["api"]):
        with follow_logs(distributed.plane, function) as follower:
            for daemon in daemons:
                daemon.process.terminate()
            try:
                for daemon in daemons:
                    daemon.until_stopped()
                    assert "graceful shutdown exceeded" not in daemon.output
            finally:
                for daemon in daemons:
                    daemon.kill()
                    daemon.start()
                distributed.until_ready()
            follower.until_stream_ends()
        assert not follower.ended_cleanly
    distributed.plane.clear()


@pytest.mark.slow
def test_followers_are_limited_do_not_delay_shutdown_and_a_restart_repeats_no_line(tmp_path):
    program = "print('before', flush=True); wait('go'); print('between', flush=True); wait('end')"
    with Up(tmp_path, max_log_readers_per_account=2) as up:
        task = Task.process(up.plane, program)
        with follow_logs(up.plane, task) as follower:
            with follow_logs(up.plane, task):
                refused(up.plane.http.get(logs_path(task)), 429, "FNPLANE_MAX_LOG_READERS_PER_ACCOUNT")
            until(lambda: follower.entries and up.plane.http.get(logs_path(task)).is_success)
            up.stop()
            follower.until_stream_ends()
        assert not follower.ended_cleanly
        assert "graceful shutdown exceeded" not in up.output

        task.touch("go")
        until(lambda: b"between" in b"".join(contents(up.data_dir, "instances/*/log")))
        before_the_agent = datetime.now(UTC)
        up.start()
        entries = until(lambda: len(found := read_logs(up.plane, task)) > 1 and found)
        assert log_lines(entries) == ["before", "between"]
        assert datetime.fromisoformat(entries[1]["time"]) < before_the_agent
        ok(up.plane.http.delete(task.path), 204)
        refused(up.plane.http.get(logs_path(task)), 404, "There is no task")
        up.stop()
