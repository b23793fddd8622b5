"""One question: are the two files untouched? Only then does the tool take short cuts.

They are if their text, as it was imported, is the one that our tests have seen, and
nothing in memory has replaced its functions. A comment counts as an edit.
"""

import ast
import functools
import inspect
import secrets
from pathlib import Path
from types import CodeType, ModuleType

import diversevit as dv
from diversevit import data

from .files import text_digest

# Of the two files. If you change them for good, a failing test gives the new one.
DIGEST = "e7826f5f166e25f2"
HERE = Path(__file__).parent
# The tool's own classes build on these, as they were when it was imported.
BASES: list[type] = [dv.Block, dv.Trunk, dv.ViT, dv.Recipe, dv.ViTConfig]
BASES += [data.Split, data.Dataset]


@functools.lru_cache(maxsize=4)
def compiled(text: str) -> tuple[ast.Module, CodeType]:
    return ast.parse(text), compile(text, "", "exec")


def as_written(owner: object, node: ast.Module | ast.ClassDef, code: CodeType) -> bool:
    """Whether a live module or class has the functions of this source."""
    inner = {x.co_name: x for x in code.co_consts if isinstance(x, CodeType)}
    for child in node.body:
        if isinstance(child, ast.ClassDef):
            if not as_written(vars(owner)[child.name], child, inner[child.name]):
                return False
        elif isinstance(child, ast.FunctionDef):
            live = vars(owner).get(child.name)
            for _ in child.decorator_list:
                live = getattr(live, "__wrapped__", getattr(live, "fget", live))
            if getattr(live, "__code__", None) != inner[child.name]:
                return False
    return True


def patched(module: ModuleType) -> bool:
    return not as_written(module, *compiled(module.TEXT))


def untouched() -> bool:
    tested = text_digest([dv.TEXT, data.TEXT]) == DIGEST
    return tested and not patched(dv) and not patched(data)


def refuse_stale(text: str | None) -> None:
    """A command runs what is on disk, or nothing. `text` is that of its script."""
    for module in (dv, data):
        if not patched(module) and data.text_of(vars(module)) != module.TEXT:
            problem = f"{module.__file__} has changed since it was imported"
            raise data.InputError(f"{problem}: restart Python")
    if text not in (None, dv.TEXT):
        problem = f"The tool would run {dv.__file__}, and this script differs from it"
        raise data.InputError(f"{problem}: run that file, in a new Python")


def tool_texts() -> list[str]:
    """Of all that can change a run. The views cannot."""
    rooms = ("settings", "inputs", "methods", "runs")
    files = [file for room in rooms for file in sorted(HERE.glob(f"{room}/*.py"))]
    return [file.read_text("utf-8") for file in files]


TOOL_AS_IMPORTED = tool_texts()


def codes(owner: type) -> dict[str, CodeType]:
    return {k: x.__code__ for k, x in vars(owner).items() if inspect.isfunction(x)}


def code_digest() -> str:
    """For the key of a stored run. Code that has no text matches nothing."""
    for old in BASES:
        if codes(old) != codes((vars(data) | vars(dv))[old.__name__]):
            problem = f"{old.__name__} was reloaded, and the tool still has the old one"
            raise data.InputError(f"{problem}: restart Python, or use %autoreload")
    if patched(dv) or patched(data):
        return secrets.token_hex()
    return text_digest([dv.TEXT, data.TEXT, TOOL_AS_IMPORTED, tool_texts()])
