"""JSON-RPC with a child process, in both directions."""

import contextlib
import itertools
import json
import logging
import subprocess
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

from .shapes import Failure, Fields

Handler = Callable[[Any, Callable[[str], None]], Any]
"""Serves a request of the host's, given its parameters and a way to stream."""
Listener = Callable[[Fields], object]

_FAILED = -32000
_log = logging.getLogger("plugcell")


class PlugcellError(Exception):
    """Any failure of the host or of a plugin. Match on `code`."""

    def __init__(self, failure: Failure, value: Any = None) -> None:
        super().__init__(failure, value)
        self.failure = failure
        self.code = failure["code"]
        self.retry_after_ms = failure.get("retryAfterMs")
        """Set if the host was overloaded. The request did not run, and may be repeated after this delay."""
        self.value = value
        """What the plugin returned, when it reported the failure instead of throwing."""

    def __str__(self) -> str:
        advice = f"\nhelp: {self.failure['help']}" if "help" in self.failure else ""
        return self.failure["message"] + advice


class Connection:
    """Safe to use from several threads. One of its own reads, and each handler runs on a new one."""

    def __init__(self, command: Sequence[str], handlers: dict[str, Handler], on_event: Listener | None) -> None:
        # Ctrl-C is this process's to handle. The program ends when its input does.
        self._child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)
        assert self._child.stdin and self._child.stdout
        self._input, self._output = self._child.stdin, self._child.stdout
        self._handlers, self._on_event = handlers, on_event
        self._ids = itertools.count(1)
        self._writing = threading.Lock()
        self._waiting: dict[int, tuple[Future[Any], Listener | None]] = {}
        self._gone: Failure | None = None
        self._reader = threading.Thread(target=self._read, name="plugcell", daemon=True)
        self._reader.start()

    def begin(self, method: str, params: Fields, on_progress: Listener | None = None) -> tuple[int, Future[Any]]:
        """Sends a request, and gives its id and its answer to come."""
        if threading.current_thread() is self._reader:
            raise RuntimeError("on_event and on_progress cannot use the host: its answers arrive on their thread")
        id, answer = next(self._ids), Future[Any]()
        line = _encode({"id": id, "method": method, "params": params})
        answer.set_running_or_notify_cancel()
        self._waiting[id] = (answer, on_progress)
        self._write(line)
        if self._gone:
            self._fail(id, self._gone)
        return id, answer

    def request(self, method: str, **params: Any) -> Any:
        return self.begin(method, params)[1].result()

    def notify(self, method: str, **params: Any) -> None:
        self._write(_encode({"method": method, "params": params}))

    def end(self) -> None:
        """The program answers what it has been asked, and then ends."""
        with self._writing, contextlib.suppress(OSError):
            self._input.close()
        self._reader.join()

    def _write(self, line: bytes) -> None:
        # A write fails only if the program has ended or is about to, which the reader reports.
        with self._writing, contextlib.suppress(OSError, ValueError):
            self._input.write(line)
            self._input.flush()

    def _fail(self, id: int, failure: Failure) -> None:
        if waiter := self._waiting.pop(id, None):
            waiter[0].set_exception(PlugcellError(failure))

    def _read(self) -> None:
        with self._output:
            for line in self._output:
                try:
                    self._receive(json.loads(line))
                except Exception:
                    _log.exception("a message from plugcell was not handled")
        self._gone = {"code": "unavailable", "message": f"plugcell has ended (exit code {self._child.wait()})"}
        for id in list(self._waiting):
            self._fail(id, self._gone)

    def _receive(self, message: Fields) -> None:
        match message:
            case {"id": id, "result": result}:
                self._waiting.pop(id)[0].set_result(result)
            case {"id": id, "error": {"data": failure}}:
                self._fail(id, failure)
            case {"id": id, "method": method, "params": params}:
                threading.Thread(target=self._serve, args=(id, method, params), daemon=True).start()
            case {"method": "progress", "params": {"id": id, "progress": progress}} if id in self._waiting:
                if on_progress := self._waiting[id][1]:
                    on_progress(progress)
            case {"method": "event", "params": event} if self._on_event:
                self._on_event(event)

    def _serve(self, id: int, method: str, params: Fields) -> None:
        def chunk(text: str) -> None:
            self.notify("progress", id=id, progress={"type": "chunk", "text": text})

        try:
            if method not in self._handlers:
                raise NotImplementedError(f"this client does not supply {method}")
            line = _encode({"id": id, "result": self._handlers[method](params, chunk)})
        except Exception as error:
            data = error.failure if isinstance(error, PlugcellError) else None
            line = _encode({"id": id, "error": {"code": _FAILED, "message": str(error) or repr(error), "data": data}})
        self._write(line)


def _encode(message: Fields) -> bytes:
    return json.dumps({"jsonrpc": "2.0", **message}, separators=(",", ":"), allow_nan=False).encode() + b"\n"
