"""The shapes of the protocol, which docs/rpc.md describes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NotRequired, Protocol, Required, TypedDict

Fields = dict[str, Any]


@dataclass(frozen=True)
class Output:
    """What a call gave."""

    value: Any
    """What the plugin returned."""
    text: str
    """What a model should read."""
    content: list[Fields] = field(default_factory=list)
    """The result as MCP content blocks, if it has any that text cannot carry."""


class Failure(TypedDict):
    code: str
    message: str
    help: NotRequired[str]
    stack: NotRequired[str]
    retryAfterMs: NotRequired[int]


class Tool(TypedDict):
    name: str
    description: str
    inputSchema: Fields


class ModelTool(TypedDict):
    """A tool with a name and an object schema that models' APIs accept."""

    name: str
    description: str
    parameters: Fields
    plugin: str
    tool: str


class Description(TypedDict):
    name: str
    version: str
    description: str
    dialect: str
    tools: list[Tool]
    commands: list[Fields]
    hooks: list[str]
    permissions: list[str]
    granted: list[str]
    withheld: list[str]
    mcp: NotRequired[Fields]
    """If it is an MCP server, all that it lists, as it sent it."""


class LoadFailure(TypedDict):
    source: str
    error: Failure


class Loaded(TypedDict):
    plugins: list[Description]
    failed: list[LoadFailure]


class Status(TypedDict):
    running: bool
    pid: int | None
    calls: int
    failures: int
    restarts: int


class GrantOptions(TypedDict, total=False):
    allow: Sequence[str]
    """Permissions such as `net:example.com`, `read:/data`, `env:NAME`, `run:git` or `llm`."""
    deny: Sequence[str]
    accept_all: bool
    """Accepts the sensitive permissions that the plugin asks for."""
    config: Fields
    """Settings. An install stores them, and a load does not."""


class InstallOptions(GrantOptions, total=False):
    args: Sequence[str]
    """An MCP server's arguments."""
    env: dict[str, str]
    """An MCP server's environment variables."""


class InstallOutcome(TypedDict):
    name: str
    version: str
    source: str
    status: Literal["installed", "updated", "unchanged", "outdated"]
    signature: NotRequired[Literal["unverified"]]
    toolChanges: NotRequired[list[Fields]]
    startError: NotRequired[Failure]


class InstalledPlugin(TypedDict, total=False):
    """It has only `name` and `error` if its record or its manifest cannot be read."""

    name: Required[str]
    version: str
    description: str
    dialect: str | None
    enabled: bool
    source: str
    permissions: list[str]
    dependencies: dict[str, str]
    error: Failure


class LoadOptions(GrantOptions, total=False):
    limits: dict[str, int]
    dialect: str
    export: str
    threaded: bool
    lazy: bool
    idle_timeout_ms: int
    """Stops an MCP server that has been unused for this long."""


class CallOptions(TypedDict, total=False):
    timeout: float
    """Seconds."""
    session: str
    on_progress: Callable[[Fields], object]


class ToolCall(TypedDict):
    id: str
    plugin: str
    tool: str
    input: Any
    session: str | None


class Approval(TypedDict):
    plugin: str
    tool: str
    reason: str | None
    session: str | None


class Consent(TypedDict):
    plugin: str
    permissions: list[str]
    deeds: list[str]


class Memory(Protocol):
    """An agent's memory. If it also has `put(entry)` and `delete(id)`, plugins can change it."""

    def find(self, query: Fields, /) -> list[Fields]: ...

    def get(self, id: str, /) -> Fields | None: ...


class Llm(Protocol):
    """A language model. It may pass pieces of its reply to `chunk`, and returns `{"content": ...}`."""

    model: str

    def complete(self, request: Fields, chunk: Callable[[str], None], /) -> Fields: ...
