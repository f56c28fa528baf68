"""`compile_once` and `bounded_shapes`: on a lazy device, new values must not mean a new graph."""

from __future__ import annotations

import contextlib
import difflib
import gc
import itertools
import re
from collections.abc import Iterator
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from gradspec._backends import xla
from gradspec._backends.autograd import backward
from gradspec._backends.registry import CPU
from gradspec._checks.parity import optimizer_step
from gradspec._checks.registry import built_in, one_dtype
from gradspec._checks.values import is_inplace
from gradspec._core import trees
from gradspec._core.calls import FunctionInput, call_tensors, map_call
from gradspec._core.errors import CheckFailed, NotApplicable, Unsupported, may_decline, must_work, within
from gradspec._core.rng import generator, seed_globals
from gradspec._core.tensors import copy_tensor, is_plain
from gradspec._harness.attributes import plain_values
from gradspec._harness.batches import Axis, batch_axis
from gradspec._harness.builder import move
from gradspec._harness.cloning import clone_module
from gradspec._harness.observation import OUTPUT, Key, Part, cotangent_for
from gradspec._harness.trial import Trial

_STEPS, _WARM_UP, _MOST_COINCIDENCES = 10, 3, 2
_ROWS, _COUNTS = 8, (3, 5, 2, 6, 4)
_SALT_SIZES = itertools.count(2)


class _Salt:
    """A zero of a shape that no earlier graph had. With it, the cache of compiled graphs hides no compilation."""

    def __init__(self, place: torch.device) -> None:
        self.place, self.size = place, next(_SALT_SIZES)

    def sent(self, tensor: Tensor) -> Tensor:
        moved = copy_tensor(tensor).detach().to(self.place)
        if is_plain(tensor) and tensor.dtype != torch.bool:
            moved = moved + torch.zeros(self.size, dtype=tensor.dtype).to(self.place).sum().to(tensor.dtype)
        return moved.requires_grad_(tensor.requires_grad)


@attrs.frozen
class _StepSeen:
    compiles: int
    graph: list[str]
    attributes: dict[str, Any]
    fallbacks: dict[str, int]

    @property
    def operations(self) -> list[str]:
        """XLA makes constants of the scalars 0 and 1, and shares equal ones, which gives a few graphs more."""
        return [line for line in self.graph if not re.search(r"\[\] (prim::Constant|xla::device_data)", line)]


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """A step computes every live tensor, so the moment at which a cycle is freed would change the graph."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def _training_step(trial: Trial, module: nn.Module, call: FunctionInput, salt: _Salt) -> _StepSeen:
    device, call = trial.device, map_call(salt.sent, call)
    leaves = [each for each in (*call_tensors(call), *module.parameters()) if each.requires_grad]
    call = map_call(lambda tensor: tensor.clone(), call)
    with must_work("forward"):
        outputs = trees.tensors(module(*call.args, **call.kwargs))
    with must_work("backward"):
        live = [each for each in outputs if each.requires_grad]
        seeds = [cotangent_for(each, trial.seed, ()).to(salt.place) for each in live]
        results = outputs + [each for each in backward(live, seeds, leaves, retain_graph=False) if each is not None]
        graph = device.graph_text(results)
        device.sync()
    lines = [re.sub(r"%\d+( = )?|, location=\S+", "", line).strip() for line in graph.splitlines()]
    return _StepSeen(device.compile_count() or 0, lines, plain_values(module), dict(device.fallbacks()))


def _causes(before: _StepSeen, after: _StepSeen) -> list[str]:
    causes = []
    for tag, start, _, other, _ in difflib.SequenceMatcher(
        None, before.graph, after.graph, autojunk=False
    ).get_opcodes():
        if tag != "equal" and start < len(before.graph) and other < len(after.graph):
            causes.append(f"the graph first differs at: {before.graph[start]:.110} -> {after.graph[other]:.110}")
            break
    if changed := [name for name, value in after.attributes.items() if before.attributes.get(name, value) != value]:
        causes.append(f"Python attributes that change with each call: {', '.join(changed[:5])}")
    if read := [name for name, count in after.fallbacks.items() if count > before.fallbacks.get(name, 0)]:
        causes.append(f"values go to the CPU in mid-step, and may decide a shape or a branch: {', '.join(read[:5])}")
    return causes


@built_in(where="lazy", dtypes=one_dtype, locates=True)
def check_compile_once(trial: Trial) -> None:
    device = trial.device
    if device.compile_count() is None:
        raise Unsupported(f"{device.name} does not count its compilations")
    module, salt = trial.build(), _Salt(device.torch_device())
    seed_globals(trial.seed)
    device.seed(trial.seed)
    device.sync()
    start, steps, excused = device.compile_count(), list[_StepSeen](), 0
    with _without_garbage_collection():
        for step in range(_STEPS):
            with within(f"in step {step + 1}"):
                steps.append(_training_step(trial, module, trial.other_call(step), salt))
            if step < _WARM_UP or steps[-1].compiles == steps[-2].compiles:
                continue
            if excused < _MOST_COINCIDENCES and steps[-1].operations == steps[-2].operations:
                excused += 1
                continue
            headline = f"step {step + 1} of {_STEPS} compiles a new graph, after {_WARM_UP} steps of warm-up"
            raise CheckFailed("\n".join([headline, *_causes(*steps[-2:])]))
    if excused:
        trial.note("the same operations were compiled again when a scalar happened to be 0, 1 or equal to another")
    if steps[-1].compiles == start:
        raise NotApplicable("nothing was compiled")


def _bounded_step(
    trial: Trial,
    module: nn.Module,
    axis: Axis,
    call: FunctionInput,
    mask: Tensor,
    cotangents: dict[Key, tuple[Tensor, int | None]],
) -> dict[Key, Tensor]:
    """Forward, backward and an optimizer step on the rows that a mask picks on the device."""
    place = trial.device.torch_device()
    rows = torch.nonzero(mask.to(place)).squeeze(1)
    call = map_call(lambda tensor: tensor.detach().to(place).requires_grad_(tensor.requires_grad), call)
    call = axis.on(call, lambda tensor, at: tensor.detach().index_select(at, rows).requires_grad_(tensor.requires_grad))
    weights = {name: each for name, each in module.named_parameters() if each.requires_grad}
    inputs = [each for each in call_tensors(call) if each.requires_grad]
    call = map_call(torch.clone, call) if is_inplace(trial, module) else call
    outputs = {(OUTPUT, *leaf.path): leaf.value for leaf in trees.tensor_leaves(module(*call.args, **call.kwargs))}
    seeds = [
        whole.to(place) if at is None else whole.to(place).index_select(at, rows) for whole, at in cotangents.values()
    ]
    gradients = backward([outputs[key] for key in cotangents], seeds, [*weights.values(), *inputs])
    stepped = optimizer_step(
        module, {name: each for name, each in zip(weights, gradients, strict=False) if each is not None}
    )
    found = outputs | {("afterwards", label): each for label, each in stepped.items()}
    found |= {("input", str(at)): each for at, each in enumerate(gradients[len(weights) :]) if each is not None}
    return dict(zip(found, trial.device.fetch(list(found.values())), strict=True))


@built_in(where="xla", dtypes=one_dtype, claim="supports_bounded_shapes", needs_batch=True)
def check_bounded_shapes(trial: Trial) -> None:
    module, device = trial.build(device=CPU), trial.device
    axis, output_axes = batch_axis(trial, module)
    call, salt = axis.resized(trial.call, _ROWS), _Salt(device.torch_device())
    whole = trial.observe(module, call, device=CPU, backward=False)
    if whole.drew:
        raise NotApplicable("the module draws random numbers, which cannot be replayed at a dynamic size")
    counts = []
    for step, count in enumerate(_COUNTS):
        rows = torch.randperm(_ROWS, generator=generator(trial.seed, step))[:count].sort().values
        expected = trial.observe(
            module, axis.select(call, rows.tolist()), device=CPU, afterwards=lambda found: optimizer_step(module, found)
        )
        cotangents: dict[Key, tuple[Tensor, int | None]] = {}
        for key, (_, value) in expected.of_kind(OUTPUT).items():
            if isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex()):
                picked, at = cotangent_for(value, trial.seed, key), output_axes.get(key)
                padded = (
                    picked if at is None else torch.zeros_like(whole.parts[key].value).index_copy_(at, rows, picked)
                )
                cotangents[key] = padded, at
        moved = move(clone_module(module), device)
        mask = salt.sent(torch.zeros(_ROWS).index_fill_(0, rows, 1.0))
        with within(f"for {count} of {_ROWS} rows"):
            with may_decline("XLA's dynamic shapes", only_if=step == 0), must_work("a step"), xla.symbolic_sizes():
                found = _bounded_step(trial, moved, axis, call, mask, cotangents)
            inputs = [key for key in expected.of_kind("gradient") if key[1].startswith("input")]
            found |= {
                key: found.get(("input", str(at)), torch.zeros_like(expected.parts[key].value))
                for at, key in enumerate(inputs)
            }
            wanted = {key: part for key, part in expected.parts.items() if key in found}
            actual = attrs.evolve(expected, parts={key: Part(part.label, found[key]) for key, part in wanted.items()})
            trial.compare(actual, attrs.evolve(expected, parts=wanted), (device.name, "cpu"))
        counts.append(device.compile_count() or 0)
        if step > 1 and counts[-1] > counts[-2]:
            raise CheckFailed(
                f"a new graph is compiled for {count} of {_ROWS} rows, after two steps of warm-up\n"
                "the size is read in Python or by an operation that runs on the CPU, "
                "or XLA_EXPERIMENTAL lacks nonzero:masked_select"
            )
