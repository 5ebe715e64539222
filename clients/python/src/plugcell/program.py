"""Where the `plugcell` program is, and this package's command that runs it."""

import os
import sys
from pathlib import Path

StrPath = str | os.PathLike[str]


def _is_native(path: Path) -> bool:
    """Packages put a script of the same name on PATH, which must not start itself for ever."""
    try:
        with path.open("rb") as file:
            return file.read(4) == b"\x7fELF" and os.access(path, os.X_OK)
    except OSError:
        return False


def find_program(explicit: StrPath | None = None) -> str:
    """`explicit`, else `$PLUGCELL_PROGRAM`, else this package's own copy, else the one on PATH."""
    if named := explicit or os.environ.get("PLUGCELL_PROGRAM"):
        return os.fspath(named)
    for folder in [Path(__file__).absolute().parent / "bin", *map(Path, os.get_exec_path())]:
        if folder.is_absolute() and _is_native(folder / "plugcell"):
            return str(folder / "plugcell")
    raise FileNotFoundError(
        "the plugcell program is not in this package or on PATH: install it, or set PLUGCELL_PROGRAM"
    )


def main() -> None:
    """Becomes the program."""
    try:
        os.execvp(find_program(), ["plugcell", *sys.argv[1:]])
    except OSError as error:
        print(f"error: cannot start plugcell: {error}", file=sys.stderr)
        sys.exit(2)
