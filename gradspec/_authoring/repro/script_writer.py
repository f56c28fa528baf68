"""Fills a template with a case's module and inputs, and puts the imports in front."""

from __future__ import annotations

import itertools
import os
import re
import sys
import textwrap
from pathlib import Path
from typing import Any

import attrs
import torch
from torch import Tensor, nn

import gradspec
from gradspec._authoring.repro import templates
from gradspec._authoring.repro.recipes import Recipe
from gradspec._authoring.source import Group, Inexpressible, Source, Writer, text
from gradspec._backends.operator_trace import Program
from gradspec._checks.jit.custom_compilers import REGISTERED_COMPILERS
from gradspec._core.calls import FunctionInput
from gradspec._core.dtypes import is_inexact
from gradspec._core.files import read_text
from gradspec._core.function_module import FunctionMaker
from gradspec._core.tensors import is_plain
from gradspec._engine import Trial
from gradspec._run.cases import PlannedCase
from gradspec._run.runner import environment_of
from gradspec._spec.declarations import Backward

# Beyond this, values are no longer something to paste.
_MOST_EXACT_VALUES = 20_000
_RELEASES_OF_NAMES = re.compile(r";\s+[\w =]+ = None$", re.MULTILINE)
_USES_GRADSPEC = re.compile(r"^\s*(from|import) (gradspec|modules_db)\b", re.MULTILINE)
# The script has its own sample, and shows the bug whatever the rules expect.
_LEFT_OUT = ("init", "inputs", "reference_fn", "module_inputs_func", "module_error_inputs_func", "skips", "decorators")


def _import_root(home: str) -> Path | None:
    """Return the folder that a module of the user's own is imported from, or None for an installed one."""
    file = getattr(sys.modules.get(home.partition(".")[0]), "__file__", None)
    if file is None or home.partition(".")[0] in ("gradspec", "modules_db", *sys.stdlib_module_names):
        return None
    if "site-packages" in file:
        return None
    path = Path(file)
    return path.parent.parent if path.stem == "__init__" else path.parent


def _uses_gradspec(home: str) -> bool:
    """Return whether the module, or a package above it, imports gradspec."""
    packages = itertools.accumulate(home.split("."), "{}.{}".format)
    files = [getattr(sys.modules.get(package), "__file__", None) or "" for package in packages]
    return any(_USES_GRADSPEC.search(read_text(file)) for file in files if file.endswith(".py"))


def _stated(record: Any) -> dict[str, Any]:
    """Return the arguments that make one of gradspec's records, without those at their defaults."""
    given = {field: getattr(record, field.name) for field in attrs.fields(type(record))}
    return {field.alias: value for field, value in given.items() if value not in (field.default, {}, Backward())}


class ScriptWriter(Writer):
    """With `is_exact`, tensors are written out in full. Otherwise floating-point ones are drawn at random."""

    def __init__(self, is_exact: bool) -> None:
        super().__init__()
        self.is_exact = is_exact
        self._definitions: list[str] = []
        self._values_written = 0

    def _values(self, tensor: Tensor) -> Group:
        """Write a contiguous tensor with these values, or with random ones of the same sign."""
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

    def _object(self, value: Any) -> Source:
        if isinstance(value, FunctionInput):
            return self.function_input(value)
        if attrs.has(type(value)) and type(value).__name__ in dir(gradspec):
            return self.call(self.own(type(value).__name__), (), _stated(value))
        return super()._object(value)

    def _constructed(self, trial: Trial, module: nn.Module) -> Source:
        """Write the expression that builds the module."""
        maker = trial.entry.module_cls
        if isinstance(maker, FunctionMaker):
            self._definitions.append(templates.FUNCTION.format(self.named(maker.function)))
            return "Function()"
        call = trial.sample.constructor_input
        try:
            return self.call(self.named(maker), call.args, call.kwargs)
        except Inexpressible:  # A lambda or a local function. What it has made may still have a name.
            return self.value(module)

    def _module(self, trial: Trial, check: str) -> str:
        """Write the code that builds the module and gives it its dtype, mode and weights."""
        module = trial.on_cpu.build()
        cast = "" if trial.dtype == torch.float32 else f".to({trial.dtype})"
        is_for_inference = check in REGISTERED_COMPILERS and not REGISTERED_COMPILERS[check].has_gradients
        mode = "train" if trial.training and not is_for_inference else "eval"
        source = f"{text(self._constructed(trial, module), '    ')}{cast}.{mode}()"
        if self.is_exact and (state := dict(module.state_dict())):
            return f"{source}\n    module.load_state_dict({text(self.value(state), '    ')}, strict=False)"
        return f"{source}\n    {templates.MOVE_WEIGHTS}" if list(module.parameters()) else source

    def _operators(self, program: Program) -> str:
        """Define a module that runs the traced operators, and return the expression that builds it."""
        forward = _RELEASES_OF_NAMES.sub("", program.module.code).strip()
        forward = re.sub(r"(?<![.\w])(inf|nan|device)\b", r"torch.\1", forward)
        self._definitions.append(f"class Operator(torch.nn.Module):\n{textwrap.indent(forward, '    ')}")
        return "Operator()"

    def _script(self, case: PlannedCase, body: str) -> str:
        """Put the setup, the imports and the definitions in front of the body. Call it once all else is written."""
        environment = dict(environment_of(case) or {})
        if case.test.device == "xla":
            environment["PJRT_DEVICE"] = os.environ.get("PJRT_DEVICE", "CPU")
        roots = sorted({os.path.relpath(root) for root in map(_import_root, self.imports) if root})
        setup = [f"os.environ.setdefault({name!r}, {value!r})" for name, value in environment.items()]
        setup += [f"sys.path.insert(0, {root!r})" for root in roots]
        if "gradspec" not in self.imports and any(map(_uses_gradspec, self.imports)):
            setup.append(f"\n\n{templates.STAND_IN}")
        needed = [f"import {name}" for name in ("os", "sys", "unittest.mock") if f"{name}." in "".join(setup)]
        self.imported("torch")
        head = "\n\n".join(filter(None, ("\n".join(needed), "\n".join(setup), self.preamble())))
        return "\n\n\n".join([head, *self._definitions, body])

    def in_plain_torch(self, case: PlannedCase, trial: Trial, recipe: Recipe) -> str:
        """Return a script that follows the recipe, and needs no gradspec."""
        check = case.test.check.name
        module = self._operators(recipe.program) if recipe.program else self._module(trial, check)
        calls = text(self.value([(tuple(call.args), dict(call.kwargs)) for call in recipe.calls]), "    ")
        if check in REGISTERED_COMPILERS and check not in templates.CONVERSIONS:
            compiler = REGISTERED_COMPILERS[check]
            self._definitions.append(f"compiler = {text(self.value(compiler.capture or compiler.backend))}")
        if "gradspec" in self.imports:
            raise Inexpressible("it is made of gradspec's own objects")
        libraries = [name for name in templates.LIBRARIES if re.search(rf"(?<![.\w]){name}\.", recipe.ending)]
        if case.test.device == "xla":
            libraries += ["torch_xla", "torch_xla.debug.metrics"]
            self._definitions.insert(0, templates.START_XLA)
        for name in libraries:
            self.imported(name)
        self.imports["torch.utils._pytree"] = {"tree_leaves", "tree_map_only"}
        return self._script(case, templates.IN_PLAIN_TORCH.format(module=module, calls=calls, ending=recipe.ending))

    def with_gradspec(self, case: PlannedCase, trial: Trial, seed: int, strict: bool) -> str:
        """Return a script that runs the case with gradspec. The case keeps its id, and so its seed and its weights."""
        test = case.test
        sample: dict[str, Any] = _stated(trial.sample) | {"desc": case.address.sample}
        if (reference := sample.pop("reference_fn", None)) and test.check.group == "values":
            sample["reference_fn"] = reference.function
        facts = {name: value for name, value in _stated(test.entry).items() if name not in _LEFT_OUT}
        facts |= {"name": test.entry.name, "samples": [self.call(self.own("ModuleInput"), (), sample)]}
        kind = "ModuleInfo"
        subject = facts.pop("module_cls")
        if isinstance(subject, FunctionMaker):
            kind = "FunctionInfo"
            subject = subject.function
            if twin := facts.get("twin"):
                facts["twin"] = twin.factory.function
        entry = text(self.call(self.own(kind), [subject], facts))
        selection = {"checks": test.check.name, "devices": test.device, "dtypes": test.dtype, "seed": seed}
        if strict:
            selection["strict"] = True
        run = Group(f"{self.own('run')}(", ["entry", *self.keywords(selection)]).flat()
        return self._script(case, templates.WITH_GRADSPEC.format(entry=entry, run=run, id=case.id))
