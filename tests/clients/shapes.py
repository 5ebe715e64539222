"""Checks the Python client's TypedDicts against the TypeScript types that are generated from Rust."""

import re
import runpy
import sys
from collections.abc import Iterator
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints, is_typeddict

ROOT = Path(__file__).resolve().parents[2]
CHECKED_TYPES = ["Approval", "Description", "Failure", "Status", "Tool", "ToolCall"]
JSON_KINDS = {str: "string", int: "number", bool: "boolean", NoneType: "null", list: "array", dict: "object"}


def read_declarations() -> dict[str, str]:
    """Returns the right-hand side of each generated declaration, by name."""
    source = (ROOT / "clients/typescript/src/generated.ts").read_text()
    return dict(re.findall(r"export type (\w+) = ([^;]*);", re.sub(r"/\*\*.*?\*/", "", source, flags=re.DOTALL)))


def get_typescript_kinds(expression: str, declarations: dict[str, str]) -> set[str]:
    """Returns the kinds of JSON value that the TypeScript type `expression` allows."""
    if expression.startswith(("{", "Record<")):
        return {"object"}
    if expression.startswith("Array<"):
        return {"array"}
    if " | " in expression:
        return {kind for member in expression.split(" | ") for kind in get_typescript_kinds(member, declarations)}
    if expression in declarations:
        return get_typescript_kinds(declarations[expression], declarations)
    return {"string" if expression.startswith('"') else expression}


def get_python_kinds(hint: Any) -> set[str]:
    """Returns the kinds of JSON value that the type `hint` allows."""
    if get_origin(hint) in (Union, UnionType):
        return {kind for member in get_args(hint) for kind in get_python_kinds(member)}
    return {"object" if is_typeddict(hint) else JSON_KINDS[get_origin(hint) or hint]}


def find_mismatches() -> Iterator[str]:
    """Yields a message for each Python key that Rust lacks or declares differently. Python may omit keys."""
    shapes, declarations = runpy.run_path(str(ROOT / "clients/python/src/plugcell/shapes.py")), read_declarations()
    for name in CHECKED_TYPES:
        fields = {key: rest for key, *rest in re.findall(r"(\w+)(\??): ([^,]+),", declarations[name])}
        for key, hint in get_type_hints(shapes[name]).items():
            if key not in fields:
                yield f"{name}.{key} does not exist in Rust"
                continue
            optional_marker, expression = fields[key]
            if bool(optional_marker) != (key in shapes[name].__optional_keys__):
                yield f"{name}.{key} must be {'optional' if optional_marker else 'required'}"
            if hint is not Any and get_python_kinds(hint) != get_typescript_kinds(expression, declarations):
                yield f"{name}.{key} is {hint}; expected the equivalent of {expression}"


if __name__ == "__main__":
    sys.exit("\n".join(find_mismatches()) or None)
