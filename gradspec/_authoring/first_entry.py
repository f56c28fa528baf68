"""Makes an entry from the words of a command line: `--init 64,heads=4 --input 2,8,64`."""

from __future__ import annotations

import ast
import contextlib
import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from gradspec._authoring.entry_file import Draft, Sample, entry_source
from gradspec._authoring.facts import declarations_of, suggestions_for
from gradspec._authoring.portable import PortableWriter, with_imports
from gradspec._authoring.source import Inexpressible, labelled
from gradspec._core.calls import FunctionInput, invoke, map_call
from gradspec._core.errors import UsageError, entry_code
from gradspec._core.function_module import FunctionMaker
from gradspec._core.rng import freeze_rng_state, seed_globals
from gradspec._core.signatures import signature_of
from gradspec._spec.short_form import materialize
from gradspec._spec.tensor_specs import TensorSpec, rand, randint, randmask, randn

_SHAPE = re.compile(r"\s*(?:(\w+)\s*=)?\s*(\d+(?:\s*[,x]\s*\d+)*)\s*,?\s*")
_SPECS: dict[str, Callable[..., TensorSpec]] = {spec.__name__: spec for spec in (randn, rand, randint, randmask)}


def _value(node: ast.expr) -> Any:
    """Evaluate a literal, a spec or a bare word."""
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id in _SPECS:
        call = _call(node)
        return _SPECS[node.func.id](*call.args, **call.kwargs)
    if isinstance(node, ast.Name):  # The shell has taken its quotes.
        return {"true": True, "false": False}.get(node.id, node.id)
    return ast.literal_eval(node)


def _call(node: ast.Call) -> FunctionInput:
    keywords = {str(keyword.arg): _value(keyword.value) for keyword in node.keywords}
    return FunctionInput(*map(_value, node.args), **keywords)


def parsed_call(option: str, words: Sequence[str]) -> FunctionInput:
    """Parse words that each hold arguments as in Python: literals, and specs such as `randint(2, 9, high=50)`."""
    whole = FunctionInput()
    for word in words:
        try:
            node = ast.parse(f"call({word})", mode="eval").body
            if not isinstance(node, ast.Call) or not isinstance(node.func, ast.Name):
                raise SyntaxError
            part = _call(node)
        except (SyntaxError, ValueError, TypeError) as error:
            cause = error if isinstance(error, (UsageError, TypeError)) else "it is not a list of literal arguments"
            raise UsageError(f"{option} {word!r}: {cause}") from None
        whole = FunctionInput(*whole.args, *part.args, **whole.kwargs | part.kwargs)
    return whole


def with_shapes_as_specs(words: Sequence[str]) -> list[str]:
    """Spell out the words that are only a shape: `2,8,64` and `2x8x64` stand for `randn(2, 8, 64)`."""

    def spelled_out(shape: re.Match[str]) -> str:
        name, sizes = shape.groups()
        spec = f"randn({sizes.replace('x', ',')})"
        return f"{name}={spec}" if name else spec

    return [spelled_out(shape) if (shape := _SHAPE.fullmatch(word)) else word for word in words]


def _facts(maker: Any, init: FunctionInput, inputs: FunctionInput) -> dict[str, Any]:
    """Call the module once, and return the options that are inferred for its entry."""
    with freeze_rng_state(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        seed_globals(0)
        call = materialize(inputs, "cpu", torch.float32, requires_grad=True)
        with entry_code("with these --init arguments, the constructor"):
            module = invoke(maker, materialize(init, "cpu", torch.float32, requires_grad=False))
        with entry_code("with these --input arguments, forward"):
            invoke(module, map_call(torch.clone, call))
        return suggestions_for([(module, call)]) | declarations_of(module)


def _makes_module(subject: Any, init: FunctionInput) -> bool:
    """Return whether the subject is a class or a factory of modules, and not itself the function to check."""
    if isinstance(subject, type) or init.args or init.kwargs:
        return True
    with contextlib.suppress(Exception):
        signature_of(subject).bind()
        return isinstance(subject(), nn.Module)
    return False


def first_entry(subject: Any, init: FunctionInput, inputs: FunctionInput, twin: Any = None) -> str:
    """Return the source of a file with one entry, for a class, a factory or a function."""
    if isinstance(subject, nn.Module) or not callable(subject):
        raise UsageError(f"{subject!r:.80} is no class or function; for an instance, use `gradspec record`")
    is_module = _makes_module(subject, init)
    options = _facts(subject if is_module else FunctionMaker(subject), init, inputs)
    writer = PortableWriter()
    try:
        sample = Sample(writer.function_input(init), writer.function_input(inputs))
        options |= {"twin": twin} if twin else {}
        draft = Draft("", "", writer.named(subject), [sample], options, is_function=not is_module)
        return with_imports(labelled("entry = ", entry_source(draft, ""))) + "\n"
    except Inexpressible as reason:
        raise UsageError(f"no entry can be written: {reason}") from None
