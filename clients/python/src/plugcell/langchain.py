"""Plugins' tools as LangChain tools. This needs the `langchain` extra."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Unpack

from langchain_core.tools import BaseTool, ToolException

from .connection import PlugcellError
from .host import Call, Host
from .shapes import CallOptions, Fields, Output


def tools(host: Host, **options: Unpack[CallOptions]) -> list[BaseTool]:
    """A tool for each of the loaded plugins' tools.

    The model reads the result's text and pictures, and the message's `artifact` is what the plugin
    returned. A failure becomes a message with the status `error`, which the model can act on.
    """
    return [
        _PluginTool(
            name=tool["name"],
            description=tool["description"],
            args_schema=tool["parameters"],
            start=partial(host.start_tool, tool, **options),
            response_format="content_and_artifact",
            handle_tool_error=True,
        )
        for tool in host.tools()
    ]


class _PluginTool(BaseTool):
    """Not a `StructuredTool`, which would take an argument named `config` for its own."""

    start: Callable[[Fields], Call]

    def _run(self, /, **arguments: Any) -> tuple[str | list[Fields], Any]:
        with _as_tool_exception():
            return _message(self.start(arguments).result())

    async def _arun(self, /, **arguments: Any) -> tuple[str | list[Fields], Any]:
        with _as_tool_exception():
            return _message(await self.start(arguments))


@contextmanager
def _as_tool_exception() -> Iterator[None]:
    try:
        yield
    except PlugcellError as error:
        raise ToolException(f"{error.code}: {error.failure['message']}") from error


def _message(output: Output) -> tuple[str | list[Fields], Any]:
    images = [block for block in output.content if block.get("type") == "image"]
    blocks = [{"type": "image", "base64": image["data"], "mime_type": image["mimeType"]} for image in images]
    return ([{"type": "text", "text": output.text}, *blocks] if blocks else output.text), output.value
