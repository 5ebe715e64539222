"""Uses the Python client: `python rpc.py SCENARIO`."""

import asyncio
import sys
import unittest
from collections.abc import Callable
from pathlib import Path
from typing import Any

from plugcell import Host, PlugcellError

FIXTURES = Path(__file__).resolve().parents[2] / "fixtures"
FORECAST = FIXTURES / "console/forecast"
raises = unittest.TestCase().assertRaisesRegex


def calls() -> None:
    events: list[dict[str, Any]] = []
    with Host(on_event=events.append) as host:
        forecast = host.load(FORECAST, accept_all=True)
        assert forecast.call("weather", {"city": "Oslo"}).value["temperature"] == 8
        assert forecast.run("greet", "Ada").text == "Hello, Ada"
        assert forecast.describe()["withheld"] == []
        with raises(PlugcellError, "may not read /etc/hostname"):
            forecast.call("snoop")
        watching = forecast.start("watch")
        watching.cancel()
        with raises(PlugcellError, "cancelled"):
            watching.result()

        async def give_up() -> None:
            await asyncio.wait_for(forecast.start("watch"), 0.2)

        with raises(TimeoutError, ""):
            asyncio.run(give_up())
        assert host.tick()["success"]
    assert any(event.get("message") == "looking up Oslo" for event in events)
    with raises(PlugcellError, "has ended"):
        host.plugins()


def store() -> None:
    with Host() as host:
        assert host.install(FIXTURES / "serve/desk", accept_all=True)["status"] == "installed"
        assert host.update("desk", check=True)["status"] == "unchanged"
        host.disable("desk")
        assert not host.installed()[0]["enabled"]
        host.enable("desk")
        host.remove("desk", purge=True)
        assert host.installed() == []


def services() -> None:
    class Notes:
        def find(self, query: dict[str, Any]) -> list[dict[str, Any]]:
            return [{"text": forecast.call("shout", query["text"]).text}]

        def get(self, id: str) -> None:
            raise KeyError(id)

    class Echo:
        model = "echo"

        def complete(self, request: dict[str, Any], chunk: Callable[[str], None]) -> dict[str, Any]:
            return {"content": request["model"]}

    with Host(memory=Notes(), llm=Echo(), policy=lambda call: call["tool"] != "snoop" or "no snooping") as host:
        forecast = host.load(FORECAST, allow=["memory:read"])
        report = host.load(FIXTURES / "console/report", allow=["llm"])
        assert forecast.call("recall", {"text": "rain"}).value == ["RAIN"]
        assert report.call("ask", {"question": "who?"}).value["data"] == ["echo"]
        host.add_tool("double", lambda number: number * 2, input_schema={"type": "number"})
        assert host.plugin("host").call("double", 21).value == 42
        with raises(PlugcellError, "no snooping"):
            forecast.call("snoop")
        with raises(PlugcellError, "missing"):
            host.memory.get("missing")


def langchain() -> None:
    from langchain_core.messages import AIMessage
    from langchain_core.utils.function_calling import convert_to_openai_tool
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode
    from plugcell.langchain import tools

    with Host() as host:
        host.load(FORECAST)
        offered = tools(host)
        assert convert_to_openai_tool(offered[0])["function"]["parameters"]["required"] == ["city"]
        graph = StateGraph(MessagesState).add_node("tools", ToolNode(offered)).add_edge(START, "tools").compile()
        asked = {"weather": {"city": "Oslo"}, "shout": {"input": "hi"}, "echo": {"config": 1, "self": 2}, "snoop": {}}
        turn = AIMessage("", tool_calls=[{"id": name, "name": name, "args": args} for name, args in asked.items()])
        for state in graph.invoke({"messages": [turn]}), asyncio.run(graph.ainvoke({"messages": [turn]})):
            weather, shout, echo, snoop = state["messages"][1:]
            assert weather.artifact == {"city": "Oslo", "sky": "clear", "temperature": 8}, weather
            assert (shout.content, echo.artifact) == ("HI", asked["echo"]), (shout, echo)
            assert snoop.status == "error" and snoop.content.startswith("permission_denied"), snoop


{"calls": calls, "services": services, "store": store, "langchain": langchain}[sys.argv[1]]()
