"""The running ranks of `dropcast serve`."""

import contextlib
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from dropcast import _launch
from dropcast._errors import RunError
from dropcast._wire import Block, Wire, not_inherited

Answer = Callable[[Wire, dict[str, Any], list[Block]], None]
_ERROR = "dropcast: error: "


class Ranks:
    """They start in the background. They end when the connection closes, however it does."""

    def __init__(self, n_ranks: int, hosts: Sequence[str]) -> None:
        command = [str(_launch.find_launcher()), "-n", str(n_ranks)]
        command += (
            ["--hosts", ",".join(hosts)] if hosts else ["--spread"] * _launch.has_allocation()
        )
        may_be_remote = len(command) > 3 or "host" in os.environ.get("DROPCAST_MPIRUN_FLAGS", "")
        self._listener = not_inherited(
            socket.create_server(("" if may_be_remote else "127.0.0.1", 0))
        )
        self._listener.settimeout(0.05)
        self._secret = secrets.token_hex()
        self._wire: Wire | None = None
        self._owner = os.getpid()
        self._message = ""
        self._is_closed = False
        self.scratch = ""  # Rank 0's folder for results that are not to be kept.
        self.is_here = True  # Whether rank 0 is on this node.
        # In a session of its own, it is left alone by a Ctrl-C that is meant for Python.
        self._process = subprocess.Popen(
            [*command, "serve"],
            stdin=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=_launch.environment(),
            start_new_session=True,
            text=True,
            errors="replace",
        )
        host = socket.gethostname() if may_be_remote else "127.0.0.1"
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError), self._process.stdin as address:
            print(host, self._listener.getsockname()[1], self._secret, file=address)
        self._relay = threading.Thread(target=self._relay_errors, daemon=True)
        self._relay.start()

    @property
    def are_up(self) -> bool:
        return not self._is_closed and self._owner == os.getpid() and self._process.poll() is None

    def request(
        self, fields: Mapping[str, Any], answer: Answer | None = None
    ) -> tuple[dict[str, Any], list[Block]]:
        """Until the reply comes, `answer` gets rank 0's other messages. Raises `RunError`."""
        words = [list(os.fsencode(word)) for word in fields["arguments"]]
        try:
            wire = self.connect()
            wire.send({**fields, "arguments": words})
            while "exit_code" not in (message := wire.receive())[0]:
                if answer is not None:
                    answer(wire, *message)
        except ConnectionError:
            self._report_end()
        except BaseException:
            self.close()
            raise
        reply = message[0]
        if reply["is_last"]:
            self.close()
        if reply["exit_code"] != 0:
            raise RunError(reply["message"], reply["exit_code"])
        return message

    def connect(self) -> Wire:
        """Waits for them to be up."""
        while self._wire is None:
            if self._process.poll() is not None:
                self._report_end()
            with contextlib.suppress(TimeoutError):
                self._greet(self._listener.accept()[0])
        return self._wire

    def close(self) -> None:
        if self._is_closed or self._owner != os.getpid():
            return
        self._is_closed = True
        self._listener.close()
        if self._wire is not None:
            self._wire.socket.close()
        for patience_s, next_signal in (
            (5 if self._wire else 0, signal.SIGTERM),
            (5, signal.SIGKILL),
        ):
            try:
                self._process.wait(patience_s)
            except subprocess.TimeoutExpired:
                os.killpg(self._process.pid, next_signal)
        self._process.wait()
        if self.scratch and self.is_here:
            shutil.rmtree(self.scratch, ignore_errors=True)

    def _greet(self, connection: socket.socket) -> None:
        wire = Wire(connection)
        connection.settimeout(2)
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            greeting = wire.greeting()
            if secrets.compare_digest(greeting["secret"], self._secret):
                connection.settimeout(None)
                peer = connection.getpeername()[0]
                self.is_here = peer == connection.getsockname()[0] or peer.startswith("127.")
                self._wire, self.scratch = wire, greeting["scratch"]
                self._listener.close()
                return
        connection.close()

    def _relay_errors(self) -> None:
        assert self._process.stderr is not None
        with self._process.stderr as lines:
            for line in lines:
                if _ERROR in line:
                    self._message = line.partition(_ERROR)[2].strip()
                elif not self._is_closed and not self._message:
                    sys.stderr.write(line)

    def _report_end(self) -> NoReturn:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(10)
        self._relay.join(2)
        self.close()
        raise RunError(
            self._message or "dropcast did not finish", self._process.returncode or 1
        ) from None
