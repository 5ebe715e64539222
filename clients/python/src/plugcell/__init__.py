"""Runs JavaScript and TypeScript agent plugins unchanged, each in a confined V8 isolate."""

from .connection import PlugcellError
from .host import Call, Host, Plugin
from .program import find_program
from .shapes import Llm, Memory, Output

__all__ = ["Call", "Host", "Llm", "Memory", "Output", "PlugcellError", "Plugin", "find_program"]
