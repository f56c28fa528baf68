"""`forward_ad` and `vmap`: other ways to differentiate and to batch, against reverse mode and a loop."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from gradspec._backends.autograd import backward, custom_nodes
from gradspec._backends.draws import math_attention
from gradspec._checks import declared_gradients as declared
from gradspec._checks.lifting import bland_parameters, is_in_domain, lifted, saturation_residue, woken
from gradspec._checks.registry import built_in, widest_of_each_kind
from gradspec._core.compare import Sides, Tolerance, number, scale_of, tensor_difference
from gradspec._core.dtypes import epsilon
from gradspec._core.errors import CheckFailed, Inconclusive, NotApplicable, Unsupported, may_decline, within
from gradspec._core.rng import generator, noise_like
from gradspec._core.tensors import as_real_vector, dense, is_plain
from gradspec._harness.programs import BackwardProgram, GraphProgram, ModuleProgram
from gradspec._harness.trial import Trial
from gradspec._harness.variation import blend

_BATCH = 3
_AGREEMENT = 1e-6


def _prepared(trial: Trial) -> tuple[ModuleProgram, list[Tensor], list[Tensor]]:
    program, _ = lifted(trial, second_order=True)
    if not all(map(is_plain, program.inputs.values())):
        raise NotApplicable("an input is sparse")
    point = woken(program, bland_parameters(program), generator(trial.seed, "wake"))
    point = point if is_in_domain(program, point) else program.values
    outputs = program.evaluate(point)
    if not any(output.numel() for output in outputs):
        raise NotApplicable("the outputs are empty")
    return program, point, outputs


def _terms(first: Tensor, second: Tensor) -> Tensor:
    first = as_real_vector(first)
    return torch.where(first == 0, 0.0, first * as_real_vector(second))


def _require_adjoint(
    trial: Trial,
    program: GraphProgram,
    point: list[Tensor],
    chosen: tuple[list[int], list[int]],
    push: Callable[[dict[int, Tensor]], Sequence[Tensor | None]],
    residue: float = 0.0,
) -> None:
    """For any direction v and cotangent u, u·(Jv) by forward mode equals (uJ)·v by reverse mode."""
    variables, outputs = chosen
    source, forward = generator(trial.seed, "forward_ad"), program.forward(point)
    weights = {
        at: noise_like(each, source) * each.isfinite() for at, each in enumerate(forward.outputs) if at in outputs
    }
    gradients = forward.pull([weights.get(at) for at in range(len(forward.outputs))])
    bound = max(
        _AGREEMENT, 100 * max(epsilon(each.dtype) for each in point), (trial.surroundings.tolerance or Tolerance()).rtol
    )
    loudest = max([0.0, *(scale_of(each) for each in (*gradients, *forward.outputs) if each is not None)])
    for group in [variables] + [[at] for at in variables[: 8 if variables[1:] else 0]]:
        tangents = {at: noise_like(point[at], source) for at in group}
        pushed = push(tangents)
        ahead = [
            _terms(weights[at], each.cpu()) for at, each in enumerate(pushed) if at in weights and each is not None
        ]
        back = [_terms(tangents[at], each) for at, each in enumerate(gradients) if at in tangents and each is not None]
        first, second = (torch.cat([torch.zeros(1), *side]) for side in (ahead, back))
        if not second.isfinite().all():
            raise Inconclusive("reverse mode gives a gradient that is not finite; see what `grad` says")
        allowed = bound * (first.nan_to_num(0, 0, 0).norm() + second.norm() + 1e-6 * loudest) + residue + 1e-14
        if not abs(first.sum() - second.sum()) <= allowed and (len(group) == 1 or variables[8:]):
            got, wanted = first.sum().item(), second.sum().item()
            name = program.variables[group[0]] if len(group) == 1 else "all variables"
            raise CheckFailed(
                f"the slope along a random direction in {name} differs: "
                f"forward mode {number(got, wanted)}, reverse mode {number(wanted, got)}"
            )


@built_in(dtypes=widest_of_each_kind, claim="supports_forward_ad", locates=True)
def check_forward_ad(trial: Trial) -> None:
    program, point, outputs = _prepared(trial)
    variables, kept = declared.undeclared(program, declared.exempt_pairs(trial, program))
    if not variables or not kept:
        raise NotApplicable("every gradient is declared custom")
    seeds = {at: noise_like(outputs[at], generator(trial.seed, at)) * outputs[at].isfinite() for at in kept}

    def push(tangents: dict[int, Tensor], through_backward: bool = False) -> list[Tensor | None]:
        program.restart()
        with may_decline("forward mode"), program.context(), forward_ad.dual_level():
            leaves = [program.send(value.clone()).requires_grad_(through_backward) for value in point]
            duals = [
                forward_ad.make_dual(leaf, program.send(tangents[at])) if at in tangents else leaf
                for at, leaf in enumerate(leaves)
            ]
            results: Sequence[Tensor | None] = program.functional(*duals)
            if through_backward:
                roots = [each for at, each in enumerate(results) if at in seeds and each is not None]
                results = backward(
                    roots, [program.send(each) for each in seeds.values()], [duals[at] for at in variables], True
                )
            found = [None if each is None else forward_ad.unpack_dual(each).tangent for each in results]
            return [None if each is None else dense(each.detach()).clone() for each in found]

    _require_adjoint(trial, program, point, (variables, kept), push)
    if not trial.entry.supports_gradgrad:
        return
    inner, positions = BackwardProgram(program, point, seeds, variables, False), list(range(len(variables)))
    try:
        with within("forward mode over reverse mode"), may_decline("reverse mode over reverse mode"):
            _require_adjoint(
                trial,
                inner,
                inner.values,
                (positions, positions),
                lambda tangents: push({variables[at]: each for at, each in tangents.items()}, through_backward=True),
                saturation_residue(outputs, point),
            )
        if not custom_nodes(program.forward(point).results):  # torch.func refuses most of them.
            _require_nested_forward(trial, inner, variables, seeds)
    except (Unsupported, Inconclusive) as reason:
        trial.note(f"first order only; nested, {reason}")


def _require_nested_forward(
    trial: Trial, inner: BackwardProgram, variables: list[int], seeds: dict[int, Tensor]
) -> None:
    """The second derivative along two directions, by forward mode twice and by reverse mode twice."""
    program, source = inner.inner, generator(trial.seed, "nested")
    first, second = ([noise_like(inner.point[at], source) for at in variables] for _ in range(2))
    curvature = inner.forward(inner.values).pull(first)
    terms = torch.cat(
        [torch.zeros(1), *(_terms(v, each) for v, each in zip(second, curvature, strict=False) if each is not None)]
    )

    def weighted(*tensors: Tensor) -> Tensor:
        point = {at: program.send(value) for at, value in enumerate(inner.point)} | dict(
            zip(variables, tensors, strict=True)
        )
        results = program.functional(*point.values())
        return torch.stack([(results[at] * program.send(seed).conj()).sum().real for at, seed in seeds.items()]).sum()

    def along(function: Callable[..., Tensor], direction: list[Tensor]) -> Callable[..., Tensor]:
        return lambda *tensors: torch.func.jvp(function, tensors, tuple(map(program.send, direction)))[1]

    program.restart()
    with may_decline("forward mode twice"), program.context():
        got = along(along(weighted, first), second)(*(program.send(inner.point[at].clone()) for at in variables)).item()
    wanted, bound = terms.sum().item(), max(_AGREEMENT, 100 * max(epsilon(each.dtype) for each in inner.point))
    if abs(got - wanted) > bound * (terms.norm().item() + 1e-3):
        found = (
            "jacfwd(jacfwd(f)) is wrong, by a fault of one of torch's own operations: a second derivative is "
            f"{number(got, wanted)} by forward mode twice, and {number(wanted, got)} by reverse mode twice"
        )
        if trial.entry.supports_forward_ad:
            raise CheckFailed(found)
        trial.note(found)  # Its author can do nothing about it, and has claimed nothing.


def _require_rows(labels: Sequence[str], batched: Sequence[Any], rows: Sequence[Sequence[Any]], trial: Trial) -> None:
    sides: Sides = ("vmap", "a loop")
    loudest = max([0.0, *(scale_of(each) for row in rows for each in row if each is not None)])
    for label, got, column in zip(labels, batched, zip(*rows, strict=True), strict=True):
        if got is None and all(each is None for each in column):
            continue
        wanted = torch.zeros_like(got).cpu() if any(each is None for each in column) else torch.stack(column)
        got = torch.zeros_like(wanted) if got is None else dense(got.detach()).cpu()
        if got.shape != wanted.shape:
            raise CheckFailed(f"{label} differs in shape: vmap {tuple(got.shape)}, a loop {tuple(wanted.shape)}")
        eps = epsilon(wanted.dtype)
        bound = max(_AGREEMENT, 100 * eps)
        allowed = Tolerance(bound * scale_of(wanted) + 1e3 * eps * loudest, bound).widened(trial.surroundings.tolerance)
        if line := tensor_difference(label, got, wanted, allowed, sides):
            raise CheckFailed(line)


@built_in(dtypes=widest_of_each_kind, claim="supports_vmap", locates=True)
def check_vmap(trial: Trial) -> None:
    program, point, outputs = _prepared(trial)
    mapped = len(program.inputs) or len(point)  # With no floating input, it maps over sets of weights.
    points = [[blend(value, row) if at < mapped else value for at, value in enumerate(point)] for row in range(_BATCH)]
    stacked = [
        program.send(torch.stack(column) if at < mapped else column[0])
        for at, column in enumerate(zip(*points, strict=True))
    ]
    axes = tuple(0 if at < mapped else None for at in range(len(point)))
    source = generator(trial.seed, "vmap")
    seeds = [[noise_like(output, source) * output.isfinite() for output in outputs] for _ in range(_BATCH)]
    gradient_labels = [f"the gradient of {variable}" for variable in program.variables]

    def batched_call() -> None:
        rows = [program.evaluate(each) for each in points]
        program.restart()
        with program.context():
            _require_rows(program.output_names, torch.vmap(program.functional, axes)(*stacked), rows, trial)

    def batched_cotangents() -> None:
        forward = program.forward(point)
        rows = [forward.pull(each) for each in seeds]
        live = [at for at, result in enumerate(forward.results) if result.requires_grad]
        columns = [program.send(torch.stack([row[at] for row in seeds])) for at in live]
        roots = [forward.results[at] for at in live]
        found = (
            torch.autograd.grad(roots, forward.leaves, columns, allow_unused=True, is_grads_batched=True)
            if live
            else rows[0]
        )
        _require_rows(gradient_labels, found, rows, trial)

    def per_sample_gradients() -> None:
        def gradients(*tensors: Tensor) -> Any:
            return torch.func.vjp(program.functional, *tensors)[1](tuple(map(program.send, seeds[0])))

        rows = [program.forward(each).pull(seeds[0]) for each in points]
        program.restart()
        with program.context():
            _require_rows(gradient_labels, torch.vmap(gradients, axes)(*stacked), rows, trial)

    refusals = []
    for name, part in (
        ("a batched call", batched_call),
        ("batched cotangents", batched_cotangents),
        ("per-sample gradients", per_sample_gradients),
    ):
        try:
            with within(f"for {name}"), may_decline(f"for {name}, vmap"), math_attention():
                part()
        except Unsupported as refusal:
            refusals.append(refusal)
    if refusals:
        raise refusals[0]
