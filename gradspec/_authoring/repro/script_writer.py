"""Writes the beginning of a script: its imports, `build()` and `calls()`."""

from __future__ import annotations

import itertools
import os
import re
import sys
import sysconfig
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from gradspec._authoring.source import Group, Inexpressible, Source, Writer, text
from gradspec._backends.operator_trace import Program
from gradspec._core.calls import FunctionInput
from gradspec._core.dtypes import is_inexact
from gradspec._core.files import read_text
from gradspec._core.function_module import FunctionMaker
from gradspec._core.tensors import is_plain
from gradspec._engine import Trial

# Beyond this, values are no longer something to paste.
_MOST_EXACT_VALUES = 20_000
_RELEASES_OF_NAMES = re.compile(r";\s+[\w =]+ = None$", re.MULTILINE)
_USES_GRADSPEC = re.compile(r"^\s*(from|import) (gradspec|modules_db)\b", re.MULTILINE)
_STAND_IN_FOR_GRADSPEC = """# The file holds entries too.
gradspec = sys.modules["gradspec"] = unittest.mock.MagicMock()
gradspec.ModuleInfo().name = gradspec.FunctionInfo().name = "entry"  # It may sort them by name."""
_FUNCTION = """class Function(torch.nn.Module):
    def forward(self, *args, **kwargs):
        return {}(*args, **kwargs)"""
_BUILD = """def build():
    torch.manual_seed(0)
    module = {module}
{weights}    return module"""
_MOVE_WEIGHTS = """    for parameter in module.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
"""


def _import_root(home: str) -> Path | None:
    """The folder that a module of the user's own is found in."""
    file = getattr(sys.modules.get(home.partition(".")[0]), "__file__", None)
    if (
        file is None
        or home.startswith("modules_db")
        or "site-packages" in file
        or file.startswith(sysconfig.get_path("stdlib"))
    ):
        return None
    return Path(file).parents[1 if Path(file).stem == "__init__" else 0]


def _uses_gradspec(home: str) -> bool:
    packages = itertools.accumulate(home.split("."), "{}.{}".format)
    files = [getattr(sys.modules.get(package), "__file__", None) or "" for package in packages]
    return any(_USES_GRADSPEC.search(read_text(file)) for file in files if file.endswith(".py"))


class ScriptWriter(Writer):
    """With `is_exact`, tensors are written out in full. Otherwise floating-point ones are drawn at random."""

    def __init__(self, is_exact: bool) -> None:
        super().__init__()
        self.is_exact = is_exact
        self._definitions: list[str] = []
        self._values_written = 0

    def _values(self, tensor: Tensor) -> Group:
        values = tensor.detach()
        dtype = {} if tensor.dtype == torch.float32 else {"dtype": tensor.dtype}
        if not self.is_exact and is_inexact(tensor.dtype) and values.isfinite().all():
            is_positive = not tensor.is_complex() and bool((values > 0).all())
            return self.call("torch.rand" if is_positive else "torch.randn", [tuple(tensor.shape)], dtype)
        self._values_written += tensor.numel()
        if self._values_written > _MOST_EXACT_VALUES:
            raise Inexpressible("its tensors are too large to write out")
        listing = re.sub(r"\b(inf|nan)\b", r"torch.\1", repr(values.flatten().tolist()))
        opening = self.call("torch.tensor", (), dtype).flat().replace("(", f"({listing}{', ' if dtype else ''}", 1)
        return self.call(f"{opening}.view", [tuple(tensor.shape)])

    def _tensor(self, tensor: Tensor) -> Source:
        if not is_plain(tensor):
            raise Inexpressible(f"a tensor with layout {tensor.layout}")
        source = self._values(tensor).flat()
        if not tensor.is_contiguous() and 0 not in tensor.stride():
            source = (
                f"torch.empty_strided({tuple(tensor.shape)}, {tensor.stride()}, dtype={tensor.dtype}).copy_({source})"
            )
        return source + (".requires_grad_()" if tensor.requires_grad else "")

    def _constructed(self, trial: Trial, module: nn.Module) -> Source:
        maker = trial.entry.module_cls
        if isinstance(maker, FunctionMaker):
            self._definitions.append(_FUNCTION.format(self.named(maker.function)))
            return "Function()"
        call = trial.sample.constructor_input
        try:
            return self.call(self.named(maker), call.args, call.kwargs)
        except Inexpressible:  # A lambda or a local function. What it has made may still have a name.
            return self.value(module)

    def module_builder(self, trial: Trial) -> str:
        module = trial.on_cpu.build()
        cast = "" if trial.dtype == torch.float32 else f".to({trial.dtype})"
        constructed = text(self._constructed(trial, module), "    ")
        weights = _MOVE_WEIGHTS if list(module.parameters()) else ""
        if self.is_exact and (state := dict(module.state_dict())):
            weights = f"    module.load_state_dict({text(self.value(state), '    ')})\n"
        mode = "train" if trial.training else "eval"
        return _BUILD.format(module=f"{constructed}{cast}.{mode}()", weights=weights)

    def operator_builder(self, program: Program) -> str:
        forward = _RELEASES_OF_NAMES.sub("", program.module.code).strip()
        forward = re.sub(r"(?<![.\w])(inf|nan|device)\b", r"torch.\1", forward)
        self._definitions.append(f"class Operator(torch.nn.Module):\n{textwrap.indent(forward, '    ')}")
        return "def build():\n    return Operator()"

    def calls(self, calls: Sequence[FunctionInput]) -> str:
        listing = text(self.value([(tuple(call.args), dict(call.kwargs)) for call in calls]), "    ")
        return f"def calls():\n    torch.manual_seed(0)\n    return {listing}"

    def beginning(self, environment: Mapping[str, str], packages: Sequence[str]) -> str:
        """To be called last, when all that the script needs is known."""
        if "gradspec" in self.imports:
            raise Inexpressible("it is made of gradspec's own objects")
        roots = sorted({os.path.relpath(root) for root in map(_import_root, self.imports) if root})
        setup = [f"os.environ.setdefault({name!r}, {value!r})" for name, value in environment.items()]
        setup += [f"sys.path.insert(0, {root!r})" for root in roots]
        if any(map(_uses_gradspec, self.imports)):
            setup.append(_STAND_IN_FOR_GRADSPEC)
        needed = [
            f"import {name}" for name in ("os", "sys", "unittest.mock") if any(f"{name}." in line for line in setup)
        ]
        for package in ("torch", *packages):
            self.imports.setdefault(package, set()).add("")
        self.imports["torch.utils._pytree"] = {"tree_leaves", "tree_map_only"}
        head = "\n\n".join(filter(None, ("\n".join(needed), "\n".join(setup), self.preamble())))
        return "\n\n\n".join([head, *self._definitions])
