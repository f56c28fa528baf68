"""The entry: one module, declared once."""

from __future__ import annotations

import functools
import inspect
import re
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import attrs
import torch

from gradspec._core.calls import FunctionInput
from gradspec._core.dtypes import Dtypes, as_dtypes, floating_types, is_inexact
from gradspec._core.errors import UsageError, unknown
from gradspec._core.signatures import signature_of
from gradspec._core.user_code import SourceLine, users_line
from gradspec._spec import declarations
from gradspec._spec import validation as v
from gradspec._spec.declarations import Autodiff, Backward, CustomGradient
from gradspec._spec.laws import AnyLaw, as_laws
from gradspec._spec.rules import Address, DtypeNames, Registries, Rule, Skip, rules_of
from gradspec._spec.samples import ModuleInput
from gradspec._spec.short_form import ShortForm, ranges_of
from gradspec._spec.torch_rules import CHECK_FOR_TEST, as_rules
from gradspec._spec.twin import Twin, as_twin

_DEVICE_DTYPES = re.compile(r"dtypesIf(\w+)")
Entry = TypeVar("Entry", bound=type)
#: The line at which the user made each entry. It is kept outside the entry, whose fields are its options.
_DECLARATION_LINES: weakref.WeakKeyDictionary[ModuleInfo, str] = weakref.WeakKeyDictionary()


def name_of(module_cls: Any) -> str:
    """Return an entry's default name: that of its class or factory, with a prefix as in `nn_Linear` for torch's."""
    while isinstance(module_cls, functools.partial):
        module_cls = module_cls.func
    module_cls = getattr(module_cls, "_orig", module_cls)  # torch_xla replaces nn.GRU, and keeps the original there.
    name = re.sub(r"\W", "", getattr(module_cls, "__name__", type(module_cls).__name__))
    home = getattr(module_cls, "__module__", None) or ""
    if home.startswith(("torch.nn.", "torch.ao.nn.")):
        return "_".join([*home.split(".modules")[0].split(".")[1:], name])
    return name


def written_call(given: Any) -> FunctionInput | None:
    """Convert a call as users write it (a tuple, a dict of keywords or one value) to a FunctionInput."""
    if given is None or isinstance(given, FunctionInput):
        return given
    if isinstance(given, dict):
        return FunctionInput(**given)
    return FunctionInput(*given) if type(given) in (tuple, list) else FunctionInput(given)


def _listed_samples(samples: Iterable[ModuleInput] | None) -> tuple[ModuleInput, ...] | None:
    if samples is None:
        return None
    given = v.as_tuple(samples)
    if not given:
        raise UsageError("it has no samples")
    if not all(isinstance(sample, ModuleInput) for sample in given):
        raise UsageError("samples must be ModuleInput records")
    return given


def _some_dtypes(given: DtypeNames) -> Dtypes:
    if not (found := as_dtypes(given)):
        raise UsageError("dtypes must be at least one dtype, not ()")
    return found


def _dtypes_by_device(given: Mapping[str, DtypeNames]) -> dict[str, Dtypes]:
    if not isinstance(given, Mapping):
        raise UsageError(f"device_dtypes must be a dict such as {{'xla': (torch.float32,)}}, not {given!r:.80}")
    return {device: as_dtypes(dtypes) for device, dtypes in given.items()}


def _axes_by_argument(given: Mapping[str, int | Iterable[int]]) -> dict[str, tuple[int, ...]]:
    if isinstance(given, Mapping):
        by_name = {name: v.as_tuple(axes) for name, axes in given.items()}
        if all(isinstance(name, str) and all(map(v.is_int, axes)) for name, axes in by_name.items()):
            return by_name
    raise UsageError(f"dynamic_axes must be a dict such as {{'x': (0, 1)}}, not {given!r:.80}")


def _ddp_keywords(given: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        raise UsageError(f"ddp must be a dict such as {{'find_unused_parameters': True}}, not {given!r:.80}")
    for name in given:
        known = list(inspect.signature(torch.nn.parallel.DistributedDataParallel).parameters)[1:]
        if name not in known:
            raise UsageError(unknown("ddp keyword", name, known))
    return dict(given)


def _is_module_maker(value: object) -> bool:
    if isinstance(value, type):
        return issubclass(value, torch.nn.Module)
    return callable(value) and not isinstance(value, torch.nn.Module)


def _is_optional_axis(value: Any) -> bool:
    return value is None or (v.is_int(value) and value >= 0)


def _is_name(value: object) -> bool:
    return not value or (isinstance(value, str) and re.fullmatch(r"\w+", value) is not None)


def _with_device_dtypes(options: dict[str, Any]) -> dict[str, Any]:
    """Turn PyTorch's options of the form `dtypesIfCUDA=` into `device_dtypes=`."""
    spelled = {key: found[1].lower() for key in options if (found := _DEVICE_DTYPES.fullmatch(key))}
    if not spelled:
        return options
    by_device = _dtypes_by_device(options.get("device_dtypes", {}))
    by_device |= {device: options[key] for key, device in spelled.items() if options[key] is not None}
    return {key: value for key, value in options.items() if key not in spelled} | {"device_dtypes": by_device}


def explains_misuse(cls: Entry) -> Entry:
    """Make the constructor name the entry in its errors, and suggest the nearest option for an unknown one."""
    construct = vars(cls)["__init__"]
    subject, *known = list(inspect.signature(construct).parameters)[1:]

    @functools.wraps(construct)
    def __init__(self: Any, *args: Any, **options: Any) -> None:
        try:
            options = _with_device_dtypes(options)
            for key in options.keys() - {subject, *known}:
                raise UsageError(unknown("option", key, known))
            construct(self, *args, **options)
        except UsageError as error:
            name = options.get("name") or name_of(args[0] if args else options.get(subject))
            raise UsageError(f"entry {name}: {error}") from None
        _DECLARATION_LINES[self] = users_line()

    cls.__init__ = __init__  # type: ignore[misc]
    return cls


@explains_misuse
@attrs.frozen(kw_only=True, eq=False, repr=False)
class ModuleInfo:
    """One module, its samples, and the facts about it that the checks test.

    Give the samples in exactly one way: `init` and `inputs`, `samples`, or `module_inputs_func`. An entry is validated
    when it is made. Each `supports_*` option has three values: with None the check runs, and a "not supported"
    error gives `unsupported`; with True such an error fails; and False skips the check.

    Args:
        module_cls: An `nn.Module` class, or a function that returns a module.
        init: The constructor's arguments: a tuple, a dict of keywords, one value or a `FunctionInput`.
        inputs: The arguments of forward, in the same forms. They may hold specs such as `randn(4, 3)`.
        reference_fn: `fn(module, params, *args, **kwargs)`, which gives the right outputs.
        samples: Several `ModuleInput` records.
        module_inputs_func: `fn(module_info, device, dtype, requires_grad, training, **kwargs)`, which returns them.
        module_error_inputs_func: The same for `ErrorModuleInput` records.
        name: Unique in a run. By default it is the class's name, with `nn_` in front for torch.nn.
        dtypes: Dtypes or their names.
        device_dtypes: The dtypes for particular devices, as in `{"xla": "float32"}`. `dtypesIfXLA=` works too.
        twin: A plain class or factory that takes the same constructor arguments and state_dict, or a `Twin`.
        laws: `Causal`, `Padding`, `Incremental` and `Law` records.
        skips: Rules from `skip`, `xfail` and `tolerance`.
        decorators: More rules, or test decorators.
        lenient: Whether a broken convention, or a choice that looks deliberate, is a warning instead of a failure.
            Wrong numbers, lost state and crashes in ordinary use still fail.
        train_and_eval_differ: Whether to run eval mode as well as train mode. Left out, it runs where the two differ.
            False claims that they agree.
        deterministic_eval: Whether eval mode repeats, and changes no state.
        inplace: Whether forward may write to its input. A submodule's `inplace` attribute says so too.
        module_memformat_affects_out: Whether channels-last inputs and weights must give a channels-last output.
        batch_dim: The batch axis of the first input. Other inputs and the outputs are matched by trying other sizes.
        dynamic_axes: Further axes whose size may vary, as in `{"x": (1,)}`. Axes of equal size vary together.
        parallel: `fn(module, mesh)`, which returns the module sharded over a one-dimensional `DeviceMesh`.
        ddp: The keywords with which it is meant to be wrapped in DDP, such as `{"find_unused_parameters": True}`.
        differentiable: False for a kernel with no backward. Every check then compares what forward gives.
        gradcheck_nondet_tol: How far two backward passes may differ.
        exhaustive: Whether `grad` and `gradgrad` also compare the full Jacobians.
        custom_gradients: `CustomGradient` records, for gradients that are not the derivative on purpose.
        backward: A `Backward` record, for the conventions that a hand-written backward breaks on purpose.
        supports_gradgrad: Second derivatives, in every check.
        supports_script: `jit_script`.
        supports_trace: `jit_trace`.
        supports_compile: `torch.compile` and AOTAutograd, with any backend.
        supports_export: `export`, and the inference runtimes.
        supports_forward_ad: `forward_ad`.
        supports_vmap: `vmap`.
        supports_bounded_shapes: `bounded_shapes`.
        fullgraph: Whether a graph break fails `compile`.
        autodiff: An `Autodiff` record, for `jit_autodiff`.
        cpu_inputs: The names of arguments that stay on the CPU on every device, such as `lengths`.
        allow_cpu_fallback: With False, `device_parity` fails if an operation runs on the CPU.
        is_lazy: Only for tests that come from PyTorch's suite, which may read it.
        gradcheck_fast_mode: The same.

    Examples:
        >>> entry = ModuleInfo(nn.Linear, init=(3, 2), inputs=randn(4, 3), batch_dim=0)
        >>> run(entry, checks="gradients", devices="cpu").ok
        True
    """

    module_cls: Callable[..., torch.nn.Module] = attrs.field(
        kw_only=False,
        validator=v.must_be("an nn.Module class or a factory (check_module takes an instance)", _is_module_maker),
    )
    init: FunctionInput | None = attrs.field(default=None, converter=written_call)
    inputs: FunctionInput | None = attrs.field(default=None, converter=written_call)
    reference_fn: Callable[..., Any] | None = None
    samples: tuple[ModuleInput, ...] | None = attrs.field(default=None, converter=_listed_samples)
    _module_inputs_func: Callable[..., Any] | None = attrs.field(
        default=None, alias="module_inputs_func", validator=v.optional_callable
    )
    module_error_inputs_func: Callable[..., Any] | None = attrs.field(default=None, validator=v.optional_callable)
    _name: str | None = attrs.field(
        default=None, alias="name", validator=v.must_be("letters, digits and underscores", _is_name)
    )
    dtypes: Dtypes = attrs.field(default=floating_types(), converter=_some_dtypes)
    device_dtypes: dict[str, Dtypes] = attrs.field(factory=dict, converter=_dtypes_by_device)
    twin: Twin | None = attrs.field(default=None, converter=as_twin)
    laws: tuple[AnyLaw, ...] = attrs.field(default=(), converter=as_laws)
    skips: tuple[Rule, ...] = attrs.field(default=(), converter=as_rules)
    decorators: tuple[Rule, ...] = attrs.field(default=(), converter=as_rules)
    lenient: bool = attrs.field(default=False, validator=v.boolean)
    train_and_eval_differ: bool | None = attrs.field(default=None, validator=v.optional_boolean)
    deterministic_eval: bool = attrs.field(default=True, validator=v.boolean)
    inplace: bool = attrs.field(default=False, validator=v.boolean)
    module_memformat_affects_out: bool = attrs.field(default=False, validator=v.boolean)
    batch_dim: int | None = attrs.field(default=None, validator=v.must_be("an axis, 0 or more", _is_optional_axis))
    dynamic_axes: dict[str, tuple[int, ...]] = attrs.field(factory=dict, converter=_axes_by_argument)
    parallel: Callable[..., torch.nn.Module] | None = attrs.field(default=None, validator=v.optional_callable)
    ddp: dict[str, Any] = attrs.field(factory=dict, converter=_ddp_keywords)
    differentiable: bool = attrs.field(default=True, validator=v.boolean)
    gradcheck_nondet_tol: float = attrs.field(default=0.0, validator=v.non_negative)
    exhaustive: bool = attrs.field(default=False, validator=v.boolean)
    custom_gradients: tuple[CustomGradient, ...] = attrs.field(
        default=(), converter=v.as_tuple, validator=declarations.custom_gradients
    )
    backward: Backward = attrs.field(
        factory=Backward, validator=v.must_be("a Backward record", lambda value: isinstance(value, Backward))
    )
    _supports_gradgrad: bool | None = attrs.field(default=None, alias="supports_gradgrad", validator=v.optional_boolean)
    supports_script: bool | None = attrs.field(default=None, validator=v.optional_boolean)
    supports_trace: bool | None = attrs.field(default=None, validator=v.optional_boolean)
    supports_compile: bool | None = attrs.field(default=None, validator=v.optional_boolean)
    supports_export: bool | None = attrs.field(default=None, validator=v.optional_boolean)
    supports_forward_ad: bool | None = attrs.field(default=None, validator=v.optional_boolean)
    supports_vmap: bool | None = attrs.field(default=None, validator=v.optional_boolean)
    supports_bounded_shapes: bool | None = attrs.field(default=None, validator=v.optional_boolean)
    fullgraph: bool = attrs.field(default=False, validator=v.boolean)
    autodiff: Autodiff | None = attrs.field(default=None, validator=declarations.optional_autodiff)
    cpu_inputs: tuple[str, ...] = attrs.field(default=(), converter=v.as_tuple, validator=v.names)
    allow_cpu_fallback: bool = attrs.field(default=True, validator=v.boolean)

    # For tests that come from PyTorch's suite. No check needs them.
    _is_lazy: bool | None = attrs.field(default=None, alias="is_lazy", validator=v.optional_boolean)
    gradcheck_fast_mode: bool | None = attrs.field(default=None, validator=v.optional_boolean)

    def __attrs_post_init__(self) -> None:
        if sum(given is not None for given in (self.inputs, self.samples, self._module_inputs_func)) != 1:
            raise UsageError("give its samples in exactly one way: inputs=, samples= or module_inputs_func=")
        if self.inputs is None and (self.init is not None or self.reference_fn is not None):
            raise UsageError("init= and reference_fn= go with inputs=")
        if isinstance(self.module_inputs_func, ShortForm):
            for sample in self.module_inputs_func.samples:
                ranges_of(sample)

    def __repr__(self) -> str:
        return f"ModuleInfo({self.name})"

    @functools.cached_property
    def name(self) -> str:
        return self._name or name_of(self.module_cls)

    @property
    def formatted_name(self) -> str:
        """PyTorch's spelling of `name`."""
        return self.name

    @property
    def is_lazy(self) -> bool:
        """Whether the module makes its parameters on its first call."""
        if self._is_lazy is not None:
            return self._is_lazy
        return isinstance(self.module_cls, type) and issubclass(self.module_cls, torch.nn.modules.lazy.LazyModuleMixin)

    @functools.cached_property
    def module_inputs_func(self) -> Callable[..., Any]:
        """The sample function, in whichever way the samples were given."""
        if self._module_inputs_func is not None:
            return self._module_inputs_func
        if self.samples is not None:
            return ShortForm(self.samples)
        return ShortForm((ModuleInput(self.init or FunctionInput(), self.inputs, reference_fn=self.reference_fn),))

    @property
    def supports_gradgrad(self) -> bool:
        """Whether second order is tried."""
        return self.claim("supports_gradgrad") is not False

    @functools.cached_property
    def rules(self) -> tuple[Rule, ...]:
        return self.skips + self.decorators

    @property
    def modes(self) -> tuple[bool, ...]:
        """The values of `training` that the checks run with."""
        return (True, False) if self.train_and_eval_differ else (True,)

    def claim(self, option: str) -> bool | None:
        """Return the value that the entry gives a `supports_*` option, or None if it leaves that open."""
        if option != "supports_gradgrad":
            return getattr(self, option)
        # A second derivative runs backward again, so it needs a backward that can run twice.
        return self._supports_gradgrad if self.backward.repeatable and self.differentiable else False

    def supported_dtypes(self, device_type: str) -> Dtypes:
        return self.device_dtypes.get(device_type, self.dtypes)

    def should_skip(self, cls_name: str, test_name: str, device_type: str, dtype: torch.dtype) -> bool:
        """Return whether the entry's rules skip this test for every sample and in every mode."""
        check = CHECK_FOR_TEST.get(test_name, test_name).removeprefix("test_")
        for training in self.modes:
            address = Address(
                entry=self.name,
                check=check,
                group=Registries.group_of(check),
                device=device_type,
                dtype=dtype,
                training=training,
                is_eager=Registries.is_eager(device_type),
                test_class=cls_name,
            )
            if not any(rule.applies(address) for rule in rules_of(Skip, self.rules)):
                return False
        return True


CLAIMS = tuple(name for name in inspect.signature(ModuleInfo).parameters if name.startswith("supports_"))


def declaration_line(entry: ModuleInfo) -> SourceLine | None:
    """Return the user's line that made the entry, or None if gradspec made it."""
    return SourceLine.parse(_DECLARATION_LINES.get(entry, ""))


def with_samples(entry: ModuleInfo, samples: Iterable[ModuleInput]) -> ModuleInfo:
    """Return a copy of the entry with other samples."""
    options: dict[str, Any] = {str(field.alias): getattr(entry, field.name) for field in attrs.fields(ModuleInfo)}
    options |= dict.fromkeys(("init", "inputs", "reference_fn", "module_inputs_func"))
    options["samples"] = samples
    return ModuleInfo(**options)


def call_sample_function(function: Callable[..., Any], entry: Any, dtype: torch.dtype, training: bool) -> Any:
    """Call an entry's sample function. It always gets the CPU, so that every device is tested on the same values."""
    offered = {"device": "cpu", "dtype": dtype, "requires_grad": is_inexact(dtype), "training": training}
    parameters = signature_of(function).parameters
    takes_any_keyword = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    if "training" not in parameters and not takes_any_keyword:
        del offered["training"]
    return function(entry, **offered)
