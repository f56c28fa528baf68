"""Keeps a few distinct calls of each module class and custom function, while a program runs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from gradspec._authoring.construction import weight_count
from gradspec._authoring.entry_file import Draft, Sample
from gradspec._authoring.live.constructions import Constructions, LiveWriter
from gradspec._authoring.live.resizing import copies_to_try
from gradspec._authoring.portable import PortableWriter
from gradspec._authoring.source import Group, Inexpressible
from gradspec._authoring.stand_ins import GIVEN_DATA, looks_continuous
from gradspec._backends.interception import is_transformed, operator_home, operator_name
from gradspec._core import trees
from gradspec._core.calls import FunctionInput, call_tensors, named_tensors
from gradspec._core.dtypes import is_inexact
from gradspec._modules.casting import own_dtype

# For each class or function. Later calls cost one look-up, and no memory.
_MOST_KEPT = 24
_MOST_WEIGHTS = 10_000_000
_NOT_RECORDED = ("torch", "torch_xla", "functorch", "gradspec")


def _form(value: Any) -> object:
    """Without sizes and numbers, which may change with every step."""
    if isinstance(value, Tensor):
        return value.dim(), value.is_floating_point()
    return value if type(value) in (bool, str) else type(value).__name__


def _want_gradients(forward: Any, call: FunctionInput) -> None:
    """Where the program took no gradient, the entry asks for those of the activations."""
    floating = {name: each for name, each in named_tensors(forward, call).items() if is_inexact(each.dtype)}
    for at, (name, tensor) in enumerate(floating.items()):
        if not GIVEN_DATA.search(name) and (at == 0 or looks_continuous(tensor)):
            tensor.requires_grad_()


def _subject_source(kind: type, operator: str | None, home: str) -> str:
    writer = PortableWriter()
    if operator:
        return f"{writer.imported(home)}{writer.imported('torch')}torch.ops.{operator}"
    return writer.named(kind) + ("" if issubclass(kind, nn.Module) else ".apply")


class Recorder(Constructions):
    def __init__(self) -> None:
        super().__init__()
        #: By class or function, and then by the constructor's arguments and the form of the call.
        self._kept: defaultdict[object, dict[object, Draft]] = defaultdict(dict)
        #: The forms of call that each instance has been seen with.
        self._forms: Any = WeakIdKeyDictionary()

    def drafts(self) -> list[Draft]:
        """Each has one sample, or else the reason why not."""
        return [draft for kept in list(self._kept.values()) for draft in list(kept.values())]

    def calling(self, subject: Any, args: Any, kwargs: dict[str, Any]) -> Callable[[], None] | None:
        kind = subject if isinstance(subject, type) else type(subject)
        operator = operator_name(subject)
        home = operator_home(operator) if operator else kind.__module__
        kept = self._kept[home, operator or kind.__qualname__]
        if home.partition(".")[0] in _NOT_RECORDED or len(kept) >= _MOST_KEPT:
            return None
        form = (*map(_form, args), *kwargs, *map(_form, kwargs.values()))
        is_module = isinstance(subject, nn.Module)
        if form in self._forms.get(subject, ()) or is_transformed() or not (is_module or trees.tensors((args, kwargs))):
            return None
        name = operator.partition(".")[2].replace(".", "_") if operator else kind.__name__
        try:
            init = self.source_of(subject)
            key: object = init.flat(), form
            if (draft := kept.get(key)) is None:
                source = _subject_source(kind, operator, home)
                sample = self._sample(subject if is_module else nn.Module(), init, FunctionInput(*args, **kwargs))
                draft = Draft(home, name, source, [sample], is_function=not is_module)
        except Exception as error:  # Nothing that goes wrong here may reach the program.
            key = problem = str(error) or repr(error)
            draft = Draft(home, name, problem=problem)

        def keep() -> None:
            kept[key] = draft
            self._forms.setdefault(subject, set()).add(form)

        return keep

    def _sample(self, module: nn.Module, init: Group, call: FunctionInput) -> Sample:
        if (weights := weight_count(module)) > _MOST_WEIGHTS:
            raise Inexpressible(f"it has {weights:,} weights; record a smaller configuration")
        tensors = call_tensors(call)
        takes_gradients = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
        reason = "its inputs are too large"
        forms = []
        with torch.inference_mode(False), torch.no_grad():
            copies = list(copies_to_try(call, module))
            for copy in copies:
                if not takes_gradients:
                    _want_gradients(module.forward, copy)
                try:
                    forms.append(LiveWriter(self).forward_input(module.forward, copy)[0])
                except Inexpressible as error:  # A mask may be too long to write at one size only.
                    reason = str(error)
        if not forms:
            raise Inexpressible(reason)
        size = weights + sum(each.numel() for each in call_tensors(copies[0]))
        device = tensors[0].device.type if tensors else "cpu"
        return Sample(init, forms[0], fallbacks=forms[1:], size=size, dtype=own_dtype(module, call), device=device)
