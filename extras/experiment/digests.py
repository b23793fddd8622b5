"""What a run was made with, so that a stored one is never taken for the present code's.

Code is read from the functions in memory, not from their files: that is what trains, whether it
was edited, patched or defined in a notebook. Comments and docstrings do not count.
"""

import dis
import hashlib
import inspect
import re
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

import data
import diversevit
from extras.experiment import controls, devices, fast, selection, store
from extras.experiment.methods import Method
from extras.experiment.records import Digests, Selection
from extras.experiment.settings import Config

LIBRARIES = tuple({sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib")})
# These check input or fetch files, and change no number.
IGNORED = {"check_images", "head_numbers", "from_pretrained", "download_mnist_cifar", "reading"}


def names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        yield from names_in(constant) if isinstance(constant, CodeType) else ()


class Description:
    """Turns a function, with all that it can reach outside libraries, into plain lists."""

    def __init__(self, own: set[str]) -> None:
        self.own = own | {"diversevit", "data", "extras"}  # packages, wherever they are installed
        self.seen: dict[int, Any] = {}

    def in_library(self, module: str | None) -> bool:
        if not module or module.split(".")[0] in self.own:
            return False
        file = getattr(sys.modules.get(module), "__file__", None) or ""
        built_in = module.split(".")[0] in sys.stdlib_module_names
        return built_in or file.startswith(LIBRARIES) or "-packages" in file

    def of(self, thing: Any) -> Any:
        if thing is None or isinstance(thing, str | bytes | int | float | Path):
            return repr(thing)
        if isinstance(thing, tuple):
            return [self.of(item) for item in thing]
        if isinstance(thing, set | frozenset):
            return sorted(map(repr, thing))
        if id(thing) in self.seen:
            return "as above"
        self.seen[id(thing)] = thing  # held, so that its id is not given to another
        if isinstance(thing, torch.Tensor):
            return self.of(thing.detach().cpu().double().numpy())
        if isinstance(thing, np.ndarray):
            return [thing.shape, hashlib.sha256(thing.tobytes()).hexdigest()]
        if isinstance(thing, list):
            return self.of(tuple(thing))
        if isinstance(thing, Mapping):
            return self.of(tuple(thing.items()))
        if isinstance(thing, CodeType):
            return [(op.opname, self.of(op.argval)) for op in dis.get_instructions(thing)]
        if isinstance(thing, FunctionType):
            return self.function(thing)
        if isinstance(thing, partial):
            return self.of((thing.func, thing.args, thing.keywords))
        if isinstance(thing, MethodType):
            return self.of((thing.__func__, thing.__self__))
        if isinstance(thing, property):
            return self.of(thing.fget)
        if isinstance(thing, type):
            return self.kind(thing)
        if isinstance(thing, ModuleType):
            return thing.__name__.rpartition(".")[2]
        if "__wrapped__" in dir(thing):  # a static method, or a cached or compiled function
            return self.of(thing.__wrapped__)
        ours = isinstance(thing, torch.nn.Module) or not self.in_library(type(thing).__module__)
        if ours and hasattr(thing, "__dict__"):
            return self.of((type(thing), vars(thing)))
        return re.sub(r" at 0x\w+", "", repr(thing))

    def function(self, function: FunctionType) -> Any:
        if self.in_library(function.__globals__.get("__name__")):
            return [function.__qualname__, self.of(getattr(function, "__wrapped__", None))]
        names = [name for name in dict.fromkeys(names_in(function.__code__)) if name not in IGNORED]
        reached = [cell.cell_contents for cell in function.__closure__ or ()]
        reached += [function.__globals__[name] for name in names if name in function.__globals__]
        for module in reached:  # which grows, for a module in a module
            if isinstance(module, ModuleType) and not self.in_library(module.__name__):
                found = (vars(module)[name] for name in names if name in vars(module))
                reached += [item for item in found if not any(item is x for x in reached)]
        return self.of((function.__code__, function.__defaults__, function.__kwdefaults__, reached))

    def kind(self, kind: type) -> Any:
        if self.in_library(kind.__module__):
            return kind.__qualname__
        members = {
            name: member
            for name, member in vars(kind).items()
            if name not in IGNORED
            and not name.startswith("_abc")
            and (name in ("__init__", "__call__") or not name.startswith("__"))
        }
        return self.of((kind.__bases__, members))


def fingerprint(*things: Any) -> str:
    own = {(inspect.getmodule(thing) or data).__name__.split(".")[0] for thing in things}
    return store.text_digest(Description(own - {"torch", "functools"}).of(things))[:10]


def digits(config: Config) -> str:
    """MNIST-CIFAR's own digest covers its vehicles alone."""
    with np.load(Path(config.data, "mnist-cifar.npz").expanduser()) as stored:
        return fingerprint(*(stored[name] for name in sorted(stored) if "digit" in name))


def shared(config: Config, dataset: data.Dataset, built: bool, weights: str) -> Digests:
    """What all of an experiment's runs depend on. `built` says that `config` built the data."""
    rough = fast.has_bfloat16(config, devices.pick_device(config.device)) and not config.backbone
    builders = {"shapes": data.shapes, "mnist-cifar": data.mnist_cifar} if built else {}
    of_digits = digits(config) if built and config.dataset == "mnist-cifar" else ""
    loop = (diversevit.adam, diversevit.learning_rate, data.Split.batch)
    return {
        "the model's code": fingerprint(diversevit.ViT, diversevit.QUICK),
        "the training loop's code": fingerprint(diversevit.train_model.__code__, *loop),
        "the data's code": fingerprint(builders.get(config.dataset)),
        "the data": dataset.digest + of_digits,
        "the pretrained weights": weights[:16],
        "the precision": "bfloat16" if rough else "float32",
        "Python": "{}.{}".format(*sys.version_info),
    }


def of_loss(method: Method) -> Digests:
    parts = [method.objective(), method.config.lam, method.loss and method.loss.penalty]
    parts += [controls.WindowedBlock] if method.name == "windows" else []
    return {"the loss's code": fingerprint(*parts)}


def of_selection(config: Config) -> Selection:
    code = fingerprint(selection.on_validation)
    return {"select_by": config.select_by, "labels": config.labels, "code": code}


def changes(stored: Digests, present: Digests) -> list[str]:
    """What differs, in words."""
    changed = [name for name in stored if stored[name] != present.get(name, stored[name])]
    if "Python" in changed:  # whose versions compile the same code differently
        changed = [name for name in changed if not name.endswith(" code")]
    shown = ("Python", "the precision")
    return [f"{x} ({stored[x]} then, {present[x]} now)" if x in shown else x for x in changed]
