"""The host and its plugins, as objects."""

import asyncio
import os
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, Self, Unpack, cast

from .connection import Connection, Handler, Listener, PlugcellError
from .program import StrPath, find_program
from .shapes import (
    Approval,
    CallOptions,
    Consent,
    Description,
    Fields,
    InstalledPlugin,
    InstallOptions,
    InstallOutcome,
    Llm,
    Loaded,
    LoadFailure,
    LoadOptions,
    Memory,
    ModelTool,
    Output,
    Status,
    ToolCall,
)

_NO_INPUT: Any = object()


class Call:
    """A running call. Take its `result()`, or `await` it. Giving up on either cancels it."""

    def __init__(self, connection: Connection, method: str, params: Fields, options: CallOptions) -> None:
        timeout, on_progress = options.get("timeout"), options.get("on_progress")
        extra = {"session": options.get("session"), "progress": on_progress is not None}
        params = params | extra | {"timeoutMs": None if timeout is None else timeout * 1000}
        self._connection = connection
        self._id, self._answer = connection.begin(method, params, on_progress)

    def cancel(self) -> None:
        """Makes it fail with the code `cancelled`, unless it is over."""
        self._connection.notify("cancel", id=self._id)

    def result(self) -> Output:
        """Raises `PlugcellError` if the plugin throws or reports failure."""
        try:
            result = self._answer.result()
        except KeyboardInterrupt:
            self.cancel()
            raise
        if not result["ok"]:
            raise PlugcellError(result["error"], result.get("value"))
        return Output(result["value"], result["text"], result.get("content", []))

    def __await__(self) -> Generator[Any, None, Output]:
        try:
            yield from asyncio.wrap_future(self._answer).__await__()
        except asyncio.CancelledError:
            self.cancel()
            raise
        return self.result()


class Plugin:
    """A handle on a loaded plugin."""

    def __init__(self, connection: Connection, name: str) -> None:
        self._connection = connection
        self.name = name

    def start(self, tool: str, input: Any = _NO_INPUT, **options: Unpack[CallOptions]) -> Call:
        """Starts a call of a tool, to cancel or to await."""
        params = {"plugin": self.name, "tool": tool, "input": {} if input is _NO_INPUT else input}
        return Call(self._connection, "call", params, options)

    def call(self, tool: str, input: Any = _NO_INPUT, **options: Unpack[CallOptions]) -> Output:
        return self.start(tool, input, **options).result()

    def run(self, command: str, *args: str, **options: Unpack[CallOptions]) -> Output:
        """Runs one of its commands with the words after the command's name."""
        return Call(self._connection, "run", {"plugin": self.name, "command": command, "args": args}, options).result()

    def describe(self) -> Description:
        return cast(Description, self._connection.request("describe", plugin=self.name))

    def manifest(self) -> Fields | None:
        return cast(Fields | None, self._connection.request("manifest", plugin=self.name))

    def status(self) -> Status:
        return cast(Status, self._connection.request("status", plugin=self.name))

    def settings(self) -> Fields:
        """Its settings, with each secret masked."""
        return cast(Fields, self._connection.request("settings", plugin=self.name))

    def configure(self, changes: Fields) -> Fields:
        """Stores settings, removes those that are None, and reloads it."""
        return cast(Fields, self._connection.request("configure", plugin=self.name, changes=changes))

    def reload(self) -> Description:
        """Reads its files again, keeping its state. If the new version fails to load, the old one stays."""
        return cast(Description, self._connection.request("reload", plugin=self.name))

    def unload(self) -> None:
        self._connection.request("unload", plugin=self.name)


class HostMemory:
    """The memory that plugins see."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def find(self, query: Fields) -> list[Fields]:
        return cast(list[Fields], self._connection.request("memory.find", **query))

    def get(self, id: str) -> Fields | None:
        return cast(Fields | None, self._connection.request("memory.get", id=id))

    def put(self, entry: Fields) -> Fields:
        return cast(Fields, self._connection.request("memory.put", **entry))

    def delete(self, id: str) -> bool:
        return bool(self._connection.request("memory.delete", id=id))


def _handler(serve: Callable[[Any], Any], key: str | None = None) -> Handler:
    return lambda params, _chunk: serve(params[key] if key else params)


def _convert_options(options: Mapping[str, object]) -> Fields:
    wire_names = {"accept_all": "acceptAll", "idle_timeout_ms": "idleTimeoutMs"}
    return {wire_names.get(name, name): value for name, value in options.items()}


def _load_params(source: StrPath, options: LoadOptions) -> Fields:
    return {"source": os.fspath(source), **_convert_options(options)}


class Host:
    """A running `plugcell rpc`. Close it, or use it in a `with` block.

    `enabled` starts it with every enabled plugin of the store, and `flags` are more of its flags.
    `policy` is asked about every tool call: True allows it, and a string is the reason not to.
    `approve` answers plugins' questions whether a tool may run, and `consent` whether a plugin may
    have sensitive permissions. Each of those, `memory` and `llm` may be called on several threads
    at once, and may use the host. `on_event` and `on_progress` are called in order, and may not.
    """

    def __init__(
        self,
        *,
        program: StrPath | None = None,
        home: StrPath | None = None,
        workspace: StrPath | None = None,
        enabled: bool = False,
        flags: Sequence[str] = (),
        on_event: Listener | None = None,
        memory: Memory | None = None,
        llm: Llm | None = None,
        policy: Callable[[ToolCall], bool | str] | None = None,
        approve: Callable[[Approval], bool] | None = None,
        consent: Callable[[Consent], bool] | None = None,
    ) -> None:
        self._tools: dict[str, Callable[[Any], Any]] = {}
        callbacks: Fields = {"policy": policy, "approve": approve, "consent": consent}
        handlers = {method: _handler(ask) for method, ask in callbacks.items() if ask}
        handlers["tool.call"] = _handler(lambda call: self._tools[call["tool"]](call["input"]))
        for name, key in {"find": None, "get": "id", "put": None, "delete": "id"}.items():
            if hasattr(memory, name):
                handlers[f"memory.{name}"] = _handler(getattr(memory, name), key)
        if llm is not None:
            handlers["llm.complete"] = llm.complete

        path_flags = [
            f"--{flag}={os.fspath(path)}" for flag, path in [("home", home), ("workspace", workspace)] if path
        ]
        command = [find_program(program), "rpc", *([] if enabled else ["--empty"]), *path_flags, *flags]
        self._connection = Connection(command, handlers, on_event)
        self.memory = HostMemory(self._connection)
        supplied = {
            name: given is not None for name, given in (callbacks | {"events": on_event, "memory": memory}).items()
        }
        try:
            result = self._connection.request("initialize", llm=None if llm is None else llm.model, **supplied)
        except BaseException:
            self._connection.end()
            raise
        self.failed: list[LoadFailure] = result["failed"]
        """The enabled plugins that did not load at the start."""

    def load(self, source: StrPath, **options: Unpack[LoadOptions]) -> Plugin:
        """Loads a plugin from a directory, a file or its installed name."""
        return self.plugin(self._connection.request("load", **_load_params(source, options))["name"])

    def load_all(self, sources: Mapping[str, LoadOptions]) -> Loaded:
        """Loads plugins that may depend on each other. One that fails does not stop the rest."""
        plugins = [_load_params(source, options) for source, options in sources.items()]
        return cast(Loaded, self._connection.request("loadAll", plugins=plugins))

    def install(
        self, source: StrPath, *, replace: bool = False, name: str | None = None, **options: Unpack[InstallOptions]
    ) -> InstallOutcome:
        """Installs a plugin. `replace` gives it the data of another publisher's plugin of the same name.

        `name` installs an MCP server under another name than its package's.
        """
        params = {"source": os.fspath(source), "replace": replace, "name": name, **_convert_options(options)}
        return cast(InstallOutcome, self._connection.request("install", **params))

    def update(self, name: str, *, check: bool = False, **options: Unpack[InstallOptions]) -> InstallOutcome:
        """Installs a plugin again from its source. With `check`, it only reports whether the source has changed."""
        params = {"name": name, "check": check, **_convert_options(options)}
        return cast(InstallOutcome, self._connection.request("update", **params))

    def remove(self, name: str, *, purge: bool = False, force: bool = False) -> None:
        """`purge` deletes its settings and data too, and `force` removes it even if other plugins depend on it."""
        self._connection.request("remove", name=name, purge=purge, force=force)

    def enable(self, name: str) -> None:
        self._connection.request("enable", name=name)

    def disable(self, name: str) -> None:
        self._connection.request("disable", name=name)

    def installed(self) -> list[InstalledPlugin]:
        """The store's plugins, whether or not they are loaded."""
        return cast(list[InstalledPlugin], self._connection.request("installed"))

    def plugin(self, name: str) -> Plugin:
        """A handle on the loaded plugin of this name, or with `host` on the tools of `add_tool`."""
        return Plugin(self._connection, name)

    def plugins(self) -> list[Description]:
        return cast(list[Description], self._connection.request("plugins"))

    def tools(self) -> list[ModelTool]:
        """Every plugin's tools, ready to offer to a model."""
        return cast(list[ModelTool], self._connection.request("tools"))

    def start_tool(self, tool: ModelTool, arguments: Fields, **options: Unpack[CallOptions]) -> Call:
        """Starts a call of one of `tools()` with the arguments that a model gave."""
        params = {"plugin": tool["plugin"], "tool": tool["tool"], "arguments": arguments}
        return Call(self._connection, "call", params, options)

    def add_tool(
        self, name: str, handler: Callable[[Any], Any], *, description: str = "", input_schema: Fields | None = None
    ) -> None:
        """Adds a tool of this program's own, which plugins can guard and call."""
        self._tools[name] = handler
        self._connection.request("addTool", name=name, description=description, inputSchema=input_schema)

    def remove_tool(self, name: str) -> None:
        self._connection.request("removeTool", name=name)
        self._tools.pop(name, None)

    def emit(self, event: str, payload: Fields | None = None) -> list[Fields]:
        """Tells plugins of something that happened in the agent, and gives their replies."""
        return cast(list[Fields], self._connection.request("emit", event=event, payload=payload or {}))

    def prompt(self, session: str | None = None) -> list[Fields]:
        return cast(list[Fields], self._connection.request("prompt", session=session))

    def skills(self, session: str | None = None) -> list[Fields]:
        return cast(list[Fields], self._connection.request("skills", session=session))

    def tick(self) -> Fields:
        return cast(Fields, self._connection.request("tick"))

    def tick_every(self, seconds: float | None) -> None:
        """Ticks now and after each interval, or with None stops doing so."""
        self._connection.request("tickEvery", intervalMs=None if seconds is None else seconds * 1000)

    def close(self) -> None:
        """Cancels running calls, lets every plugin clean up, and waits for the program to end."""
        try:
            self._connection.request("shutdown")
        except PlugcellError as error:
            if error.code not in ("unavailable", "cancelled"):
                raise
        finally:
            self._connection.end()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
