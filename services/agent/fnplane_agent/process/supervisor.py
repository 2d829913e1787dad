"""Runs one function, and keeps its log and exit status in files so that any later agent can adopt it.

It is started as a script in the instance's directory, and imports little, since every instance has one and every cold
start waits for it. It inherits the write end of a named pipe, whose closing tells an agent that it has gone.
SIGTERM is passed on to the function's process group, and SIGUSR1 kills the group.
"""

import marshal
import os
import signal
import sys
import threading
import time

LOG_BYTES = 1024 * 1024


def keep_log(source: int, path: str) -> None:
    """Keep between one and two `LOG_BYTES` of the latest output. A full disk loses output but stops nothing.

    Each line begins with a stamp: the number of the file, by which a reader knows that it missed one, and the time.
    """
    size, number, is_new_line = 0, 0, True
    while read := os.read(source, 65536):
        cut = read.find(b"\n") + 1 if size >= LOG_BYTES else 0  # A file ends with a line, unless that is huge.
        for output in filter(None, (read[:cut], read[cut:])):
            try:
                if size >= LOG_BYTES * (1 if is_new_line else 2):
                    size, number = 0, number + 1
                    os.replace(path, f"{path}.old")
                stamp = b"\x1e%d:%d " % (number, time.time_ns())
                stamped = stamp * is_new_line + output[:-1].replace(b"\n", b"\n" + stamp) + output[-1:]
                is_new_line = output.endswith(b"\n")
                with open(path, "ab") as log:
                    size += log.write(stamped)
            except OSError:
                continue


def signal_group(group: int, number: int) -> None:
    try:  # noqa: SIM105 (contextlib is one more import.)
        os.killpg(group, number)
    except (ProcessLookupError, PermissionError):
        pass


def supervise(home: str, directory: str, command: list[str], environment: dict[str, str]) -> str:
    """Return how the function ended."""
    passed_on = {signal.SIGTERM, signal.SIGUSR1}
    signal.pthread_sigmask(signal.SIG_BLOCK, passed_on)
    output, function_output = os.pipe()
    os.environ["PATH"] = environment.get("PATH", os.defpath)
    try:
        os.chdir(directory)
    except OSError as error:
        return f"The function's directory {directory} cannot be used: {error.strerror}."
    try:
        pid = os.posix_spawnp(
            command[0],
            command,
            environment,
            file_actions=[
                (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
                (os.POSIX_SPAWN_DUP2, function_output, 1),
                (os.POSIX_SPAWN_DUP2, function_output, 2),
            ],
            setpgroup=0,
            setsigmask=(),
            setsigdef=(signal.SIGPIPE, signal.SIGXFSZ, signal.SIGINT, signal.SIGHUP),
        )
    except OSError as error:
        return f"The function's command {command[0][:200]} cannot be run: {error.strerror}."
    os.chdir(home)
    os.close(function_output)
    logger = threading.Thread(target=keep_log, args=(output, f"{home}/log"), daemon=True)
    logger.start()
    signal.signal(signal.SIGTERM, lambda *_: signal_group(pid, signal.SIGTERM))
    signal.signal(signal.SIGUSR1, lambda *_: signal_group(pid, signal.SIGKILL))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, passed_on)
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    signal_group(pid, signal.SIGKILL)
    logger.join(0.5)  # A process that has left the group may hold the pipe open. The agent finds those.
    if code == 0:
        os.mkdir(f"{home}/succeeded")
    if code < 0:
        return f"The function was killed by signal {-code} ({signal.strsignal(-code)})."
    return f"The function exited with code {code}."


def main() -> None:
    home = os.getcwd()
    os.set_inheritable(int(sys.argv[1]), False)
    # The agent sends this only once its record of us is on disk. If it dies first, nothing runs unrecorded.
    if order := sys.stdin.buffer.read():
        outcome = supervise(home, *marshal.loads(order))
        with open(f"{home}/exit", "w", encoding="utf-8") as file:
            file.write(outcome)


if __name__ == "__main__":
    main()
