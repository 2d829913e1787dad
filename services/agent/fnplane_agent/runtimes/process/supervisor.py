"""The supervisor: a script that runs one function as its child process.

It writes the function's log and exit status to files, so that the agent can restart without losing either. The agent
runs it as a standalone file, in the instance's directory. It imports few modules, because every cold start waits for
it.

The supervisor holds the write end of a named pipe. When that pipe closes, the agent knows that the supervisor has
exited. It also holds the socket that reserves the function's port.

SIGTERM is forwarded to the function's process group, and SIGUSR1 kills that group. The supervisor is a Linux subreaper,
so it becomes the parent of the function's orphaned descendants. It kills them all when the function ends.
"""

import ctypes
import marshal
import os
import resource
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
else:
    import _signal as signal  # `signal` only adds enums to it, and importing those would slow the start by a quarter.

LOG_BYTES = 1024 * 1024
EXIT_BYTES = 4096
SUCCESS_MESSAGE = "The function exited with code 0."
RLIMIT_LOCKS = 10
"""The constant for Linux's `RLIMIT_LOCKS` resource limit, which is used to tag an instance's processes.

The supervisor sets the limit to a value that is unique to the instance. If the supervisor dies, the agent finds the
instance's processes by that value. The limit suits this purpose because Linux does not enforce it, and children inherit
it even if they change their session and environment.
"""

_PR_SET_CHILD_SUBREAPER = 36
_CLONE_NEWNS = 0x20000
_MS_RDONLY, _MS_REMOUNT, _MS_BIND, _MS_REC, _MS_SLAVE = 0x1, 0x20, 0x1000, 0x4000, 0x80000
_FORWARDED_SIGNALS = {signal.SIGTERM, signal.SIGUSR1}
_READ_BYTES = 65536


class LogFile:
    """A rotating log file that keeps between one and two times `LOG_BYTES` of a function's latest output.

    Each line is prefixed with the time and a file number, which goes up by one at each rotation. If the disk is full,
    whole lines are dropped, so that the function is never blocked. The file number then goes up by more than one, which
    tells a reader that lines were lost.
    """

    def __init__(self, path: str) -> None:
        self._path = path
        self._size = self._number = 0
        self._is_new_line = True
        self._unwritten = b""

    def copy_from(self, source: int) -> None:
        while chunk := os.read(source, _READ_BYTES):
            # Rotate at the end of a line, unless the line is huge.
            cut = chunk.find(b"\n") + 1 if self._size >= LOG_BYTES else 0
            for output in filter(None, (chunk[:cut], chunk[cut:])):
                self._add(output)
        self._flush()

    def _add(self, output: bytes) -> None:
        self._flush()
        if len(self._unwritten) > _READ_BYTES:
            self._drop_lines()
        if not self._unwritten and self._size >= LOG_BYTES * (1 if self._is_new_line else 2):
            try:
                os.replace(self._path, f"{self._path}.old")
                self._size, self._number = 0, self._number + 1
            except FileNotFoundError:
                self._size = 0
            except OSError:
                pass
        prefix = b"\x1e%d:%d " % (self._number, time.time_ns())
        self._unwritten += prefix * self._is_new_line + output[:-1].replace(b"\n", b"\n" + prefix) + output[-1:]
        self._is_new_line = output.endswith(b"\n")
        self._flush()

    def _drop_lines(self) -> None:
        """Drop the buffered log lines that cannot be written to disk, and mark the gap for readers of the log.

        Each line is prefixed with a file number, which goes up by one when the log is rotated. This method adds two to
        that number, so that a reader sees a skipped number and knows that lines are missing.

        Only whole lines are dropped. Two partial lines therefore stay in the buffer: the end of a line whose start is
        already on disk, and the start of the line that the function is still writing.
        """
        first, newline, rest = self._unwritten.partition(b"\n")
        self._unwritten = first[:_READ_BYTES] + newline + rest.rpartition(b"\n")[2][:_READ_BYTES]
        self._number += 2

    def _flush(self) -> None:
        try:
            while self._unwritten:
                with open(self._path, "ab", buffering=0) as log:
                    written = log.write(self._unwritten)
                self._size, self._unwritten = self._size + written, self._unwritten[written:]
        except OSError:
            pass


def signal_group(group: int, number: int) -> None:
    try:  # noqa: SIM105  # Importing contextlib would slow the start.
        os.killpg(group, number)
    except (ProcessLookupError, PermissionError):
        pass


def kill_children() -> list[int]:
    """Send SIGKILL to the supervisor's children, and return the pids of those that it could signal.

    This cannot kill an unrelated process by mistake. Even if a child has just exited, its pid is not reused until the
    supervisor reaps it.
    """
    killed = []
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        try:
            with open(f"/proc/{pid}/stat", "rb") as stat:
                parent = int(stat.read().rpartition(b")")[2].split()[1])
            if parent == os.getpid():
                os.kill(pid, signal.SIGKILL)
                killed.append(pid)
        except (OSError, IndexError):
            continue
    return killed


def has_children() -> bool:
    """Return whether the supervisor has any child. Unlike listing them, this need not read all the host's processes."""
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def kill_descendants() -> None:
    """Kill all of the supervisor's descendants.

    Only direct children are killed in each round. Their own children then become the supervisor's children, and are
    killed in the next round.
    """
    while has_children() and (killed := kill_children()):
        for pid in killed:
            os.waitpid(pid, 0)


def make_read_only(directory: str) -> None:
    """Mount a directory read-only for this process and its children, if the process has the privilege to.

    It protects cached bundles from a function that runs as root. For any other user, their file modes do that.
    """
    libc, path = ctypes.CDLL(None), os.fsencode(directory)

    def mount(source: bytes | None, target: bytes, flags: int) -> bool:
        return bool(libc.mount(source, target, None, ctypes.c_ulong(flags), None) == 0)

    # As a slave, the namespace still receives the host's new mounts, but sends none to the host.
    if libc.unshare(_CLONE_NEWNS) == 0 and mount(None, b"/", _MS_REC | _MS_SLAVE) and mount(path, path, _MS_BIND):
        mount(None, path, _MS_REMOUNT | _MS_BIND | _MS_RDONLY)


def supervise(
    instance_dir: str,
    directory: str,
    command: list[str],
    environment: dict[str, str],
    marker: int,
    read_only: str | None,
) -> str:
    """Run the function until it exits, kill its remaining processes, and return a sentence on how it ended."""
    signal.pthread_sigmask(signal.SIG_BLOCK, _FORWARDED_SIGNALS)
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    if resource.getrlimit(RLIMIT_LOCKS)[1] == resource.RLIM_INFINITY:
        resource.setrlimit(RLIMIT_LOCKS, (marker, resource.RLIM_INFINITY))
    if read_only:
        make_read_only(read_only)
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
    os.chdir(instance_dir)
    os.close(function_output)
    import threading  # Imported only now, so that the function does not wait for it.

    logger = threading.Thread(target=LogFile(f"{instance_dir}/log").copy_from, args=(output,), daemon=True)
    logger.start()
    signal.signal(signal.SIGTERM, lambda *_: signal_group(pid, signal.SIGTERM))
    signal.signal(signal.SIGUSR1, lambda *_: signal_group(pid, signal.SIGKILL))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _FORWARDED_SIGNALS)
    while (reaped := os.wait())[0] != pid:
        pass
    signal.pthread_sigmask(signal.SIG_BLOCK, _FORWARDED_SIGNALS)
    signal_group(pid, signal.SIGKILL)
    kill_descendants()
    logger.join(2)  # A process of another user, which the supervisor cannot kill, may hold the pipe open.
    if (code := os.waitstatus_to_exitcode(reaped[1])) < 0:
        return f"The function was killed by signal {-code} ({signal.strsignal(-code)})."
    return f"The function exited with code {code}." if code else SUCCESS_MESSAGE


def record_exit(file: int, outcome: str) -> None:
    """Write a sentence that says how the function ended into the file from which the agent reads it.

    The agent has preallocated the file's space, so the write normally succeeds on a full disk. A full copy-on-write
    file system may still refuse it. In that case, retry until the write succeeds or the supervisor is told to stop.
    """
    while True:
        try:
            os.pwrite(file, outcome.encode(errors="replace")[:EXIT_BYTES], 0)
            return
        except OSError:
            if signal.sigtimedwait(_FORWARDED_SIGNALS, 1):
                return


def main() -> None:
    instance_dir = os.getcwd()
    for descriptor in sys.argv[1:]:
        os.set_inheritable(int(descriptor), False)
    os.dup2(2, 1)  # This closes the socket on which the agent waits for this process to start.
    # The agent sends the command only after saving its record of this supervisor, so nothing runs unrecorded.
    if supervisor_input := sys.stdin.buffer.read():
        exit_file = os.open("exit", os.O_WRONLY)
        record_exit(exit_file, supervise(instance_dir, *marshal.loads(supervisor_input)))


if __name__ == "__main__":
    main()
