"""Which functions of the two files have been edited, and which short cuts that ends.

A short cut assumes what some functions say. The tests prove it equal to the plain pass
for the text whose digests are in tested.json. With any other text it is not taken.
After changing the two files and passing those tests, write the digests anew:

    python -m extras.experiment.edits
"""

import ast
import functools
import inspect
import json
import secrets
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, ModuleType
from typing import NamedTuple

import diversevit as dv
from diversevit import data

from .files import text_digest

HERE = Path(__file__).parent
TESTED = HERE / "tested.json"
PATCHED = "not what the file says"

BLOCKS = "the faster blocks"
TRUNK_ONCE = "one pass of the trunk for all sets of heads"
REPLAY = "replayed heads and fitted factors"
FEW_GRADIENTS = "gradients of div_batch images alone"
PAGE = "the page's own last layers"
GRAPHS = "CUDA graphs"
EQ_4_TO_7 = ["by_head", "full_gradients", "head_gradients", "objective"]
ASSUMES = {
    BLOCKS: ["Block", "Trunk.__init__", "ViT.__init__"],
    TRUNK_ONCE: ["ViT.forward", "predict"],
    REPLAY: ["Block.forward", "ViT.__init__", "ViT.forward", "predict"],
    FEW_GRADIENTS: ["Block", "ViT.__init__", "ViT.forward", *EQ_4_TO_7],
    PAGE: ["Block", "ViT.__init__", "ViT.forward", "prune", "predict"],
    GRAPHS: ["Block", "patch_embedding", "Trunk", "ViT", *EQ_4_TO_7]
    + ["cosines", "diversity_loss", "prune", "training"],
}
TRUNK = ["Block", "patch_embedding", "Trunk"]  # what cached tokens depend on

# The tool does what these lines do, and skips them. Beside each: where else to edit.
SKIPPED = {
    "optimizer = optimizer or adamw(model, recipe)": "the optimizer: edit adamw",
    "torch.manual_seed(recipe.seed) model = ViT(shape_for(dataset, model)) "
    "model.to(device)": "how fit builds the model: edit ViT.__init__",
}
SKIPPED_BY_EVERY_LAYER = {
    "l_div = diversity_loss(grads[:recipe.div_batch]) "
    "return (l_erm + recipe.lam * l_div, l_erm)": "objective's L_Div, with --layers "
    "all: edit diversity_loss",
}


class Function(NamedTuple):
    name: str  # such as "Block.forward"
    code: CodeType
    decorated: bool
    digest: str  # of its text, without comments and docstring


def functions_in(
    node: ast.Module | ast.ClassDef, code: CodeType, prefix: str = ""
) -> Iterator[Function]:
    inner = {x.co_name: x for x in code.co_consts if isinstance(x, CodeType)}
    for child in node.body:
        if isinstance(child, ast.ClassDef):
            yield from functions_in(child, inner[child.name], f"{child.name}.")
        elif isinstance(child, ast.FunctionDef):
            if ast.get_docstring(child):
                del child.body[0]
            # Python's versions differ in the brackets and quotes that they print.
            nodes = [(type(x).__name__, *leaves(x)) for x in ast.walk(child)]
            decorated = bool(child.decorator_list)
            name = prefix + child.name
            yield Function(name, inner[child.name], decorated, text_digest(nodes))


def leaves(node: ast.AST) -> list[str]:
    """A node's own names and numbers, and how many children each of its fields has."""
    found = []
    for field, value in ast.iter_fields(node):
        if isinstance(value, ast.AST):
            found.append(field)
        elif isinstance(value, list) and value:
            found.append(f"{field} {len(value)}")
        elif value not in (None, []):
            found.append(repr(value))
    return found


@functools.lru_cache(maxsize=4)
def functions_of(text: str) -> list[Function]:
    return list(functions_in(ast.parse(text), compile(text, "", "exec")))


def on_disk(module: ModuleType) -> str:
    return Path(module.__file__ or "").read_text("utf-8")


LAST_READ = {module: on_disk(module) for module in (dv, data)}


def text_of(module: ModuleType) -> str:
    """The file is read again only if other code runs now, so it may be saved freely."""
    if PATCHED in compared(module, LAST_READ[module]).values():
        LAST_READ[module] = on_disk(module)
    return LAST_READ[module]


def digests(module: ModuleType) -> dict[str, str]:
    """Of each function that runs now. A notebook may hold other code than the file."""
    return compared(module, text_of(module))


def compared(module: ModuleType, text: str) -> dict[str, str]:
    found = {}
    for function in functions_of(text):
        live: object = module
        for part in function.name.split("."):
            live = getattr(live, part, None)
        live = getattr(live, "fget", live)  # of a property
        if function.decorated and callable(live):
            live = inspect.unwrap(live)
        same = getattr(live, "__code__", None) == function.code
        found[function.name] = function.digest if same else PATCHED
    return found


def among(names: list[str], found: dict[str, str]) -> dict[str, str]:
    """The functions with these names, and the methods of such classes."""
    return {x: found[x] for x in found if x in names or x.split(".")[0] in names}


def edited(names: list[str]) -> dict[str, str | None]:
    """Those of these functions that are not the tested ones, with their digests."""
    now = among(names, digests(dv))
    tested = among(names, json.loads(TESTED.read_bytes()))
    return {x: now.get(x) for x in sorted(now | tested) if now.get(x) != tested.get(x)}


def short_cuts(plain: bool = False) -> frozenset[str]:
    """Those that may be taken now."""
    if plain:
        return frozenset()
    return frozenset(name for name in ASSUMES if not edited(ASSUMES[name]))


def refuse_skipped(every_layer: bool) -> None:
    text = " ".join(ast.unparse(ast.parse(text_of(dv))).split())
    skipped = SKIPPED | SKIPPED_BY_EVERY_LAYER if every_layer else SKIPPED
    for lines, advice in skipped.items():
        if lines not in text:
            raise data.InputError(f"The tool would skip your edit to {advice} instead")


def stamp(found: dict[str, str | None] | dict[str, str]) -> list[object]:
    """Digests for the key of something stored. Code without a text matches nothing."""
    if PATCHED in found.values():
        return [secrets.token_hex()]
    return list(found.items())


def texts() -> list[str]:
    """Of all that can change a run. The views cannot."""
    rooms = ("settings", "inputs", "methods", "runs")
    tool = [file for room in rooms for file in sorted(HERE.glob(f"{room}/*.py"))]
    files = [Path(dv.__file__), Path(data.__file__), *tool]
    return [file.read_text("utf-8") for file in files]


TOOL_AS_IMPORTED = texts()[2:]
CLASSES: list[tuple[ModuleType, type]] = [
    (dv, dv.Block),
    (dv, dv.Trunk),
    (dv, dv.ViT),
    (dv, dv.Recipe),
]
CLASSES += [(dv, dv.ViTConfig), (data, data.Split), (data, data.Dataset)]


def refuse_old_classes() -> None:
    """The tool's classes build on those that it imported, and a reload makes others."""
    for module, old in CLASSES:
        new = getattr(module, old.__name__)
        if codes(new) != codes(old):
            problem = f"{old.__name__} was reloaded, and the tool still has the old one"
            raise data.InputError(f"{problem}: restart Python, or use %autoreload")


def codes(owner: type) -> dict[str, CodeType]:
    return {k: x.__code__ for k, x in vars(owner).items() if inspect.isfunction(x)}


def code_digest() -> str:
    refuse_old_classes()
    return text_digest([TOOL_AS_IMPORTED, texts(), stamp(digests(dv) | digests(data))])


def assumed() -> dict[str, str]:
    """What tested.json should hold."""
    return among([name for names in ASSUMES.values() for name in names], digests(dv))


if __name__ == "__main__":
    TESTED.write_text(json.dumps(assumed(), indent=1) + "\n")
