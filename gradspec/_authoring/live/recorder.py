"""Keeps a few distinct calls of each module class and custom function, while a program runs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import attrs
import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from gradspec._authoring.construction import weight_count
from gradspec._authoring.entry_file import Draft, Sample
from gradspec._authoring.live.constructions import Constructions
from gradspec._authoring.live.resizing import copies_to_try
from gradspec._authoring.live.settings import Settings, settings_of, switches
from gradspec._authoring.portable import SCRIPT_NAMES, PortableWriter
from gradspec._authoring.source import Group, Inexpressible
from gradspec._authoring.stand_ins import GIVEN_DATA, looks_continuous
from gradspec._backends.interception import is_transformed, operator_home, operator_name
from gradspec._core import trees
from gradspec._core.calls import FunctionInput, call_tensors, named_tensors
from gradspec._core.dtypes import is_inexact
from gradspec._modules.casting import own_dtype

# The limit for each class or function. Later calls cost one look-up, and no memory.
_MOST_KEPT = 24
# A larger module would take minutes to check.
_MOST_WEIGHTS = 10_000_000
_NOT_RECORDED = ("torch", "torch_xla", "functorch", "gradspec")


@attrs.frozen
class RecordedSample(Sample):
    """A sample, with the settings that its module had when it was called."""

    settings: Settings = attrs.field(factory=Settings, kw_only=True)


def _form(value: Any) -> object:
    """Describe an argument without its sizes and numbers, which may change with every step."""
    if isinstance(value, Tensor):
        return value.dim(), value.is_floating_point()
    return value if type(value) in (bool, str) else type(value).__name__


def _want_gradients(forward: Any, call: FunctionInput) -> None:
    """Ask for the gradients of the activations in a call for which the program took none."""
    floating = {name: tensor for name, tensor in named_tensors(forward, call).items() if is_inexact(tensor.dtype)}
    for position, (name, tensor) in enumerate(floating.items()):
        if not GIVEN_DATA.search(name) and (position == 0 or looks_continuous(tensor)):
            tensor.requires_grad_()


def _subject_source(kind: type, operator: str | None, home: str) -> str:
    writer = PortableWriter()
    if operator:
        return f"{writer.imported(home)}{writer.imported('torch')}torch.ops.{operator}"
    if issubclass(kind, nn.Module):
        return writer.named(kind)
    return f"{writer.named(kind)}.apply"


class Recorder(Constructions):
    """A listener that drafts an entry for each distinct call. With `hides_data`, the drafts hold no data."""

    def __init__(self, hides_data: bool = False) -> None:
        super().__init__(hides_data)
        #: By class or function, and then by the constructor's arguments and the form of the call.
        self._kept: defaultdict[object, dict[object, Draft]] = defaultdict(dict)
        #: The forms of call that each instance has been seen with.
        self._forms: Any = WeakIdKeyDictionary()

    def drafts(self) -> list[Draft]:
        """Return the drafts. Each has one sample, or else the reason why it has none."""
        return [draft for kept in list(self._kept.values()) for draft in list(kept.values())]

    def _on_new_draft(self, draft: Draft, subject: Any) -> None:
        """Called when a draft is kept, for subclasses to pass it on."""

    def calling(self, subject: Any, args: Any, kwargs: dict[str, Any]) -> Callable[[], None] | None:
        """Draft a call that is about to happen. Return the function that keeps the draft once the call has worked."""
        kind = subject if isinstance(subject, type) else type(subject)
        operator = operator_name(subject)
        home = operator_home(operator) if operator else kind.__module__
        home = "__main__" if home in SCRIPT_NAMES else home
        kept = self._kept[home, operator or kind.__qualname__]
        if home.partition(".")[0] in _NOT_RECORDED or len(kept) >= _MOST_KEPT:
            return None
        is_module = isinstance(subject, nn.Module)
        form = (*map(_form, args), *kwargs, *map(_form, kwargs.values()), switches(subject) if is_module else ())
        if form in self._forms.get(subject, ()) or is_transformed():
            return None
        if not is_module and not trees.tensors((args, kwargs)):
            return None
        name = operator.partition(".")[2].replace(".", "_") if operator else kind.__name__
        try:
            init = self.arguments_of(subject).for_entry
            key: object = init.flat(), form
            draft = kept.get(key)
            if draft is None:
                source = _subject_source(kind, operator, home)
                sample = self._sample(subject if is_module else nn.Module(), init, FunctionInput(*args, **kwargs))
                draft = Draft(home, name, source, [sample], is_function=not is_module)
        except Exception as error:  # Nothing that goes wrong here may reach the program.
            key = problem = str(error) or repr(error)
            draft = Draft(home, name, problem=problem)

        def keep() -> None:
            if key not in kept:
                kept[key] = draft
                self._on_new_draft(draft, subject)
            self._forms.setdefault(subject, set()).add(form)

        return keep

    def _written_forms(self, module: nn.Module, copies: list[FunctionInput]) -> list[Group]:
        """Write each copy of a call, in the order in which to try them."""
        reason = "its inputs are too large"
        forms: dict[str, Group] = {}
        for copy in copies:
            for keeps_order in {False, self._hides_data}:
                try:
                    form, _ = self.writer(keeps_order).forward_input(module.forward, copy)
                    forms.setdefault(form.flat(), form)
                except Inexpressible as error:  # A mask may be too long to write at one size only.
                    reason = str(error)
        if not forms:
            raise Inexpressible(reason)
        return list(forms.values())

    def _sample(self, module: nn.Module, init: Group, call: FunctionInput) -> Sample:
        weights = weight_count(module)
        if weights > _MOST_WEIGHTS:
            raise Inexpressible(f"it has {weights:,} weights; record a smaller configuration")
        tensors = call_tensors(call)
        takes_gradients = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        with torch.inference_mode(False), torch.no_grad():
            copies = list(copies_to_try(call, module))
            for copy in copies:
                if not takes_gradients:
                    _want_gradients(module.forward, copy)
            inputs, *fallbacks = self._written_forms(module, copies)
        return RecordedSample(
            init,
            inputs,
            fallbacks=fallbacks,
            size=weights + sum(tensor.numel() for tensor in call_tensors(copies[0])),
            dtype=own_dtype(module, call),
            device=tensors[0].device.type if tensors else "cpu",
            settings=settings_of(module) if self._hides_data else Settings(),
        )
