"""Start a child process, and exchange pickled messages with it over its standard input and output.

A child is a new interpreter, because onnxruntime sessions, CUDA and SQLite connections do not survive a fork.
`multiprocessing` would import the host application's main module again, and start a resource tracker process.
The pipes are private to the two processes, so messages may contain passwords, unlike command-line arguments.
"""

import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import IO, Any

# Ctrl-C signals the whole foreground process group. Only the parent handles it, so SIGINT is ignored before any import.
_BOOTSTRAP_SCRIPT = """
import gc, signal
signal.signal(signal.SIGINT, signal.SIG_IGN)
gc.set_threshold(50_000)
from {module_name} import main
main()
"""
# Ends whatever the child printed during its start-up. Only messages follow it.
_START_MARKER = b"scoreline-ipc\n"


class ChildProcess:
    """The parent's handle on a process that runs `main` in the module `module_name`.

    A reader thread calls `on_message` with each message, and then `on_disconnect` when the child's output ends.
    """

    def __init__(
        self, module_name: str, on_message: Callable[[Any], None], on_disconnect: Callable[[], None] = lambda: None
    ) -> None:
        # NumPy's BLAS would otherwise start an unused thread for each core of the host.
        environment = {"OPENBLAS_NUM_THREADS": "1", **os.environ}
        command = [sys.executable, "-P", "-c", _BOOTSTRAP_SCRIPT.format(module_name=module_name)]
        self.popen = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)
        self.reader_thread = threading.Thread(target=self._read_output, args=(on_message, on_disconnect), daemon=True)
        self.reader_thread.start()

    def send_message(self, message: object) -> None:
        """Send `message`, or discard it if the child has exited."""
        assert self.popen.stdin
        _write_bytes(self.popen.stdin, pickle.dumps(message))

    def close_input(self) -> None:
        """Ask the child to exit. The parent's death has the same effect."""
        assert self.popen.stdin
        with suppress(OSError):
            self.popen.stdin.close()

    def kill(self) -> None:
        """Kill the child if it is still running, and reap it."""
        self.popen.kill()
        self.popen.wait()
        self.close_input()

    def _read_output(self, on_message: Callable[[Any], None], on_disconnect: Callable[[], None]) -> None:
        assert self.popen.stdout
        try:
            with self.popen.stdout as output:
                if any(line.endswith(_START_MARKER) for line in output):
                    for message in _read_messages(output):
                        on_message(message)
        finally:
            on_disconnect()


class ParentConnection:
    """The child's end of the pipes. It redirects standard output to standard error, because libraries may print."""

    def __init__(self) -> None:
        self._output = os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)
        _write_bytes(self._output, _START_MARKER)

    def send_message(self, message: object) -> None:
        """Send `message`, or discard it if the parent has exited."""
        _write_bytes(self._output, pickle.dumps(message))

    def receive_messages(self) -> Iterator[Any]:
        """Yield messages until the parent closes the pipe or exits."""
        return _read_messages(sys.stdin.buffer)

    def wait_for_disconnect(self) -> None:
        """Block until the parent closes the pipe or exits, discarding any messages."""
        # A daemon thread that blocks on `sys.stdin` holds its lock, which aborts the interpreter at shutdown.
        while os.read(0, 1024):
            pass


def _write_bytes(pipe: IO[bytes], data: bytes) -> None:
    with suppress(OSError):  # a broken pipe: the reading side detects the peer's exit
        pipe.write(data)
        pipe.flush()


def _read_messages(pipe: IO[bytes]) -> Iterator[Any]:
    while True:
        try:
            message = pickle.load(pipe)
        except EOFError, pickle.UnpicklingError:  # the peer exited, possibly in the middle of a message
            return
        yield message
