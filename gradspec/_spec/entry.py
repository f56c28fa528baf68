"""The entry: one module, declared once."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import attrs
import torch

from gradspec._core.calls import FunctionInput
from gradspec._core.dtypes import Dtypes, as_dtypes, floating_types, is_inexact
from gradspec._core.errors import UsageError, unknown
from gradspec._spec import declarations
from gradspec._spec import validation as v
from gradspec._spec.declarations import Autodiff, CustomGradient
from gradspec._spec.rules import Address, Rule
from gradspec._spec.samples import ModuleInput
from gradspec._spec.short_form import ShortForm, ranges_of
from gradspec._spec.torch_rules import CHECK_FOR_TEST, as_rules

_DEVICE_DTYPES = re.compile(r"dtypesIf(\w+)")
_some_dtypes = v.must_be("at least one dtype", bool)


def name_of(module_cls: Any) -> str:
    """`nn_Linear` for a module of torch.nn; for another, the name of its class or factory."""
    while isinstance(module_cls, functools.partial):
        module_cls = module_cls.func
    module_cls = getattr(module_cls, "_orig", module_cls)  # torch_xla stands in for nn.GRU.
    name = re.sub(r"\W", "", getattr(module_cls, "__name__", type(module_cls).__name__))
    home = getattr(module_cls, "__module__", None) or ""
    if home.startswith(("torch.nn.", "torch.ao.nn.")):
        return "_".join([*home.split(".modules")[0].split(".")[1:], name])
    return name


def _as_call(given: Any) -> FunctionInput | None:
    if given is None or isinstance(given, FunctionInput):
        return given
    if isinstance(given, dict):
        return FunctionInput(**given)
    return FunctionInput(*given) if type(given) in (tuple, list) else FunctionInput(given)


def _dtypes_by_device(given: Any) -> dict[str, Dtypes]:
    if not isinstance(given, Mapping):
        raise UsageError(f"device_dtypes must be a dict such as {{'xla': (torch.float32,)}}, not {given!r:.80}")
    return {device: as_dtypes(dtypes) for device, dtypes in given.items()}


def _axes_by_argument(given: Any) -> dict[str, tuple[int, ...]]:
    axes = {name: v.as_tuple(each) for name, each in given.items()} if isinstance(given, Mapping) else None
    if axes is None or not all(isinstance(name, str) and all(map(v.is_int, each)) for name, each in axes.items()):
        raise UsageError(f"dynamic_axes must be a dict such as {{'x': (0, 1)}}, not {given!r:.80}")
    return axes


def _is_module_maker(value: object) -> bool:
    if isinstance(value, type):
        return issubclass(value, torch.nn.Module)
    return callable(value) and not isinstance(value, torch.nn.Module)


@attrs.frozen(kw_only=True, init=False, eq=False, repr=False)
class ModuleInfo:
    """One module and its samples. docs/entries.md describes each option.

    Samples come from one of: `init=` and `inputs=` (with `reference_fn=`) for a single one, `samples=` for
    several, or `module_inputs_func=` for PyTorch's form.
    """

    module_cls: Callable[..., torch.nn.Module] = attrs.field(
        validator=v.must_be("an nn.Module class or a factory (check_module takes an instance)", _is_module_maker)
    )
    name: str = attrs.field(
        validator=v.must_be(
            "letters, digits and underscores", lambda name: isinstance(name, str) and bool(re.fullmatch(r"\w+", name))
        )
    )
    module_inputs_func: Callable[..., Any] = attrs.field(validator=v.must_be("a function", callable))
    module_error_inputs_func: Callable[..., Any] | None = attrs.field(default=None, validator=v.optional_callable)
    dtypes: Dtypes = attrs.field(factory=floating_types, converter=as_dtypes, validator=_some_dtypes)
    device_dtypes: dict[str, Dtypes] = attrs.field(factory=dict, converter=_dtypes_by_device)
    skips: tuple[Rule, ...] = attrs.field(default=(), converter=as_rules)
    decorators: tuple[Rule, ...] = attrs.field(default=(), converter=as_rules)
    train_and_eval_differ: bool = attrs.field(default=False, validator=v.boolean)
    deterministic_eval: bool = attrs.field(default=True, validator=v.boolean)
    inplace: bool = attrs.field(default=False, validator=v.boolean)
    module_memformat_affects_out: bool = attrs.field(default=False, validator=v.boolean)
    batch_dim: int | None = attrs.field(
        default=None, validator=v.must_be("an axis, 0 or more", lambda at: at is None or (v.is_int(at) and at >= 0))
    )
    dynamic_axes: dict[str, tuple[int, ...]] = attrs.field(factory=dict, converter=_axes_by_argument)
    supports_gradgrad: bool = attrs.field(default=True, validator=v.boolean)
    gradcheck_nondet_tol: float = attrs.field(default=0.0, validator=v.non_negative)
    exhaustive: bool = attrs.field(default=False, validator=v.boolean)
    custom_gradients: tuple[CustomGradient, ...] = attrs.field(
        default=(), converter=v.as_tuple, validator=declarations.custom_gradients
    )
    supports_script: bool | None = attrs.field(default=None, validator=v.optional_boolean)
    supports_trace: bool | None = attrs.field(default=None, validator=v.optional_boolean)
    supports_compile: bool | None = attrs.field(default=None, validator=v.optional_boolean)
    supports_export: bool | None = attrs.field(default=None, validator=v.optional_boolean)
    supports_forward_ad: bool | None = attrs.field(default=None, validator=v.optional_boolean)
    supports_vmap: bool | None = attrs.field(default=None, validator=v.optional_boolean)
    supports_bounded_shapes: bool | None = attrs.field(default=None, validator=v.optional_boolean)
    fullgraph: bool = attrs.field(default=False, validator=v.boolean)
    autodiff: Autodiff | None = attrs.field(default=None, validator=declarations.optional_autodiff)
    allow_cpu_fallback: bool = attrs.field(default=True, validator=v.boolean)

    def __init__(
        self,
        module_cls: Callable[..., torch.nn.Module],
        *,
        init: Any = None,
        inputs: Any = None,
        reference_fn: Callable[..., Any] | None = None,
        samples: Iterable[ModuleInput] | None = None,
        **options: Any,
    ) -> None:
        options["name"] = options.get("name") or name_of(module_cls)
        try:
            if sum(given is not None for given in (inputs, samples, options.get("module_inputs_func"))) != 1:
                raise UsageError("give its samples in exactly one way: inputs=, samples= or module_inputs_func=")
            if inputs is not None:
                samples = [ModuleInput(_as_call(init) or FunctionInput(), _as_call(inputs), reference_fn=reference_fn)]
            elif init is not None or reference_fn is not None:
                raise UsageError("init= and reference_fn= go with inputs=")
            if samples is not None:
                options["module_inputs_func"] = ShortForm(_listed_samples(samples))
            self.__attrs_init__(module_cls=module_cls, **_known_options(options))
        except UsageError as error:
            raise UsageError(f"entry {options['name']}: {error}") from None

    def __repr__(self) -> str:
        return f"ModuleInfo({self.name})"

    @property
    def formatted_name(self) -> str:
        """PyTorch's spelling of `name`."""
        return self.name

    @property
    def rules(self) -> tuple[Rule, ...]:
        return self.skips + self.decorators

    def supported_dtypes(self, device_type: str) -> Dtypes:
        return self.device_dtypes.get(device_type, self.dtypes)

    def should_skip(self, cls_name: str, test_name: str, device_type: str, dtype: torch.dtype) -> bool:
        """Whether a rule skips this test whole: every sample, in every mode."""
        check = CHECK_FOR_TEST.get(test_name, test_name).removeprefix("test_")
        skips = [rule for rule in self.rules if rule.action == "skip"]
        return all(
            any(rule.applies(Address(self.name, check, "", device_type, dtype, training, cls_name)) for rule in skips)
            for training in ((True, False) if self.train_and_eval_differ else (True,))
        )


def _listed_samples(samples: Any) -> tuple[ModuleInput, ...]:
    listed = v.as_tuple(samples)
    if not listed:
        raise UsageError("it has no samples")
    if not all(isinstance(sample, ModuleInput) for sample in listed):
        raise UsageError("samples must be ModuleInput records")
    for sample in listed:
        ranges_of(sample)
    return listed


def with_samples(entry: ModuleInfo, samples: Iterable[ModuleInput]) -> ModuleInfo:
    options = {field.name: getattr(entry, field.name) for field in attrs.fields(ModuleInfo)}
    options["module_inputs_func"] = ShortForm(tuple(samples))
    return ModuleInfo(**options)


def _known_options(options: dict[str, Any]) -> dict[str, Any]:
    known = [*attrs.fields_dict(ModuleInfo), "init", "inputs", "reference_fn", "samples"]
    kept: dict[str, Any] = {}
    by_device = {}
    for key, value in options.items():
        if spelled := _DEVICE_DTYPES.fullmatch(key):
            by_device[spelled[1].lower()] = value
        elif key in known:
            kept[key] = value
        else:
            raise UsageError(unknown("option", key, known))
    if by_device:
        kept["device_dtypes"] = _dtypes_by_device(kept.get("device_dtypes", {})) | by_device
    return kept


def call_sample_function(function: Callable[..., Any], entry: Any, dtype: torch.dtype, training: bool) -> Any:
    """Samples are always made on the CPU, so that every device gets the same values."""
    offered = {"device": "cpu", "dtype": dtype, "requires_grad": is_inexact(dtype), "training": training}
    parameters = inspect.signature(function).parameters
    if "training" not in parameters and not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        del offered["training"]
    return function(entry, **offered)
