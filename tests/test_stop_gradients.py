"""A gradient that is not the derivative: when it is a warning for a lenient entry, and when it still fails."""

import pytest
import torch
import torch.nn.functional as F
from helpers import Apply, assert_facts, custom, expect, fails, line_of, passes, results
from torch import nn

from gradspec import rand, randint, randn

wrong_sine = custom(torch.sin, lambda grad, x: 0.9 * grad * x.cos())
round_through = custom(torch.round, lambda grad, x: grad)


def rounds_straight_through(x):
    return x + (x.round() - x).detach()


def scales_under_no_grad(x):
    with torch.no_grad():
        scale = x.abs().mean()
    return x / scale


def assigns_to_data(x):
    y = x.clone()
    y.data = y.data.sign()
    return y


def rounds_through_data(x):
    y = x.clone()
    y.data.round_()
    return y


def clamps_under_no_grad(x):
    y = x.clone()
    with torch.no_grad():
        y.clamp_(-0.5, 0.5)
    return y


def damps_with_a_hook(x):
    y = x.clone()
    if y.requires_grad:
        y.register_hook(lambda grad: None if grad is None else 0.1 * grad)
    return y


def quantises_by_its_own_scale(x):
    scale = x.abs().mean()
    return (x / scale).round() * scale


DELIBERATE = {
    "detach": rounds_straight_through,
    "difference through .data": lambda x: x + (x.round() - x).data,
    "no_grad": scales_under_no_grad,
    "assignment to .data": assigns_to_data,
    "write through .data": rounds_through_data,
    "write under no_grad": clamps_under_no_grad,
    "hook": damps_with_a_hook,
    "rounding Function": round_through,
    "spike Function": custom(lambda x: (x > 0).to(x.dtype), lambda grad, x: grad / (1 + x.square())),
    "scaled quantiser Function": custom(quantises_by_its_own_scale, lambda grad, x: grad),
    "clamp Function": custom(lambda x: x.clamp(-0.5, 0.5), lambda grad, x: grad),
    "gradient reversal": custom(torch.clone, lambda grad, x: -grad),
    "hard gumbel_softmax": lambda x: F.gumbel_softmax(x, hard=True),
    "fake_quantize": lambda x: torch.fake_quantize_per_tensor_affine(x, 0.1, 0, -128, 127),
}


@pytest.mark.slow
@pytest.mark.parametrize("stop", DELIBERATE.values(), ids=DELIBERATE)
def test_a_deliberate_stop_warns_and_hides_no_wrong_backward_before_or_behind_it(stop):
    def chain(before, behind):
        return lambda x, weight: behind(stop(3 * before(x * weight)))

    right = {"init": (chain(torch.sin, torch.sin), 5)}
    expect("warning", Apply, "grad", "apart from that, it is right", lenient=True, **right)
    fails(Apply, "grad", "apart from that, it is right", **right)
    for wrong in (chain(wrong_sine, torch.sin), chain(torch.sin, wrong_sine)):
        fails(Apply, "grad", "0.9 times", init=(wrong, 5), lenient=True, suggestion="")


def test_the_line_of_the_stop_that_matters_is_named():
    def stable_softmax(x):
        return rounds_straight_through(5 * (x - x.max().detach()).softmax(-1)).sin()

    source = line_of(rounds_straight_through, 1)
    for check in ("grad", "gradgrad"):
        result = expect("warning", Apply, check, init=stable_softmax, lenient=True, source=source)
        assert result.message.splitlines()[0].count("detach()") == 1


def test_a_stop_that_matters_only_behind_an_estimator_is_held_too():
    def residual_quantiser(x):
        first = rounds_straight_through(x)
        return first + rounds_straight_through(4 * (x - first.detach())) / 4

    expect("warning", Apply, "grad", init=residual_quantiser, lenient=True)


class StartsFromItsFirstBatch(nn.Module):
    def __init__(self, write):
        super().__init__()
        self.write = write
        self.register_buffer("codes", torch.zeros(3, 5))

    def forward(self, x):
        self.write(self.codes, x.sin())
        return x * self.codes


WRITES = {
    "copy": lambda buffer, value: buffer.data.copy_(value),
    "through a view": lambda buffer, value: buffer.data[1:].copy_(value[1:]),
    "assignment": lambda buffer, value: setattr(buffer, "data", value),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_state_that_the_same_call_writes_through_data_is_a_stop(write):
    expect("warning", StartsFromItsFirstBatch, "grad", init=write, lenient=True)


def test_a_branch_on_requires_grad_is_named_under_forward_mode():
    def quantiser(x):
        return rounds_straight_through(x) if x.requires_grad else x.round()

    fails(Apply, "forward_ad", "requires grad", init=quantiser)
    expect("warning", Apply, "forward_ad", init=quantiser, lenient=True)


class UpdatesWhatBackwardNeeds(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("codes", torch.randn(5, 5))

    def forward(self, x):
        scores = x @ self.codes.T
        self.codes.data.mul_(0.9)
        return scores.sin()


def test_a_buffer_that_is_updated_after_it_was_saved_is_named():
    source = line_of(UpdatesWhatBackwardNeeds.forward, 1)
    for check in ("grad", "gradgrad", "forward_ad"):
        fails(UpdatesWhatBackwardNeeds, check, "buffer 'codes'", lenient=True, source=source)


def rebuilt_leaf(x):
    return x.square().mean().detach().requires_grad_()


BUGS = {
    "torch.tensor": (lambda x: torch.tensor(x.square().mean()),),
    "list of losses": (lambda x: x.sum() + torch.tensor([x.square().mean(), x.mean()]).sum(),),
    "item": (lambda x: x.sum() + x.square().mean().item(),),
    "a new leaf": (rebuilt_leaf,),
    "weight through .data": (lambda x, weight: x * weight.data, 5),
    "tied weight through .data": (lambda x, weight: (x * weight).sin() * weight.data, 5),
    "detached weight": (lambda x, weight: x * weight.detach(), 5),
    "levels": (lambda x, levels: x + (levels[(x[..., None] - levels).abs().argmin(-1)] - x).detach(), 4),
    "half a square": (lambda x: x * x.detach(),),
    "ReLU without its mask": (custom(torch.relu, lambda grad, x: grad),),
    "wrong sign": (custom(torch.sin, lambda grad, x: -grad * x.cos()),),
    "None for a weight": (custom(torch.mul, lambda grad, x, weight: (grad * weight, None)), 5),
}


@pytest.mark.parametrize("lenient", [True, False])
@pytest.mark.parametrize("init", BUGS.values(), ids=BUGS)
def test_a_bug_that_resembles_a_stop_fails_without_a_hint_that_would_silence_it(init, lenient):
    fails(Apply, "grad", init=init, lenient=lenient, suggestion="")


class Distils(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.how = how
        self.student = nn.Linear(5, 3)
        self.teacher = nn.Linear(5, 3)

    def forward(self, x):
        if self.how == "detach":
            return self.student(x) * self.teacher(x).softmax(-1).detach()
        with torch.no_grad():
            target = self.teacher(x) if self.how == "no_grad" else F.linear(x, self.teacher.weight)
        return self.student(x) * target


@pytest.mark.parametrize(("how", "status"), [("detach", "warning"), ("no_grad", "warning"), ("weight", "failed")])
def test_a_teacher_layer_may_get_no_gradient_but_a_weight_that_is_read_must(how, status):
    expect(status, Distils, "grad", init=(how,), lenient=True)


def test_no_grad_does_not_stop_forward_mode_and_the_message_says_so():
    source = line_of(scales_under_no_grad, 1)
    fails(Apply, "forward_ad", "detach() stops both", init=scales_under_no_grad, source=source)
    expect("warning", Apply, "forward_ad", init=scales_under_no_grad, lenient=True, source=source)


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
def test_a_trace_drops_no_grad_and_the_message_says_so():
    source = line_of(scales_under_no_grad, 1)
    fails(Apply, "jit_trace", "does not record", init=scales_under_no_grad, source=source)
    expect("warning", Apply, "jit_trace", init=scales_under_no_grad, lenient=True)
    fails(Apply, "jit_trace", init=lambda x: scales_under_no_grad(x) * x.sum().item(), lenient=True)


def test_the_step_size_of_a_quantiser_is_estimated_but_a_plain_factor_is_checked():
    def step_size_backward(grad, x, step):
        return grad, (grad * ((x / step).round() - x / step)).sum(0)

    learned_step = custom(lambda x, step: (x / step).round() * step, step_size_backward)
    expect("warning", Apply, "grad", init=(learned_step, 5), lenient=True)
    wrong_factor = custom(lambda x, weight: x.round() * weight, lambda grad, x, _: (grad, (grad * x.round()).mean(0)))
    fails(Apply, "grad", init=(wrong_factor, 5), lenient=True, tensor="gradient of parameter 'weights.0'")


class LooksUpCodes(nn.Module):
    def __init__(self):
        super().__init__()
        self.codes = nn.Embedding(8, 5)

    def forward(self, x):
        nearest = self.codes(torch.cdist(x, self.codes.weight).argmin(-1))
        return nearest.detach() + x - x.detach()


def test_a_codebook_is_no_teacher():
    fails(LooksUpCodes, "grad", "'codes.weight' affects the output but never trains", lenient=True)


class Normalises(nn.Module):
    def __init__(self, is_batch_norm):
        super().__init__()
        self.register_buffer("deviation", torch.ones(5) if is_batch_norm else None)

    def forward(self, x):
        if not self.training and self.deviation is not None:
            return x / self.deviation
        with torch.no_grad():
            deviation = x.std(0)
            if self.deviation is not None:
                self.deviation.lerp_(deviation, 0.1)
        return x / deviation


def standardises_before_batch_norm():
    return nn.Sequential(Normalises(is_batch_norm=False), nn.BatchNorm1d(5))


def test_a_batch_norm_must_differentiate_its_statistics():
    in_train_mode = results(Normalises, "grad", init=True, lenient=True)[0]
    assert_facts(in_train_mode, status="failed", suggestion="", source=line_of(Normalises.forward, 3))
    expect("warning", Normalises, "grad", init=False, lenient=True)
    assert results(standardises_before_batch_norm, "grad", lenient=True)[0].status != "failed"


class NormalisesItsWeight(nn.Linear):
    def forward(self, x):
        self.weight.data = F.normalize(self.weight.data, dim=1)
        return super().forward(x).sin()


@pytest.mark.parametrize("check", ["grad", "gradgrad"])
def test_a_forward_that_writes_its_weight_says_so(check):
    fails(NormalisesItsWeight, check, "forward writes to its parameters", init=(5, 3))
    expect("warning", NormalisesItsWeight, check, init=(5, 3), lenient=True)


def test_the_padding_row_of_an_embedding_is_a_warning():
    expect("warning", nn.Embedding, "grad", "padding_idx", init=(2, 4, 0), inputs=randint(9, high=2), lenient=True)


class Weighs(nn.Module):
    def __init__(self, factor=1.0):
        super().__init__()
        self.multiply = custom(torch.mul, lambda grad, x, other: (factor * grad * other, None))

    def forward(self, x, other):
        return self.multiply(x, other)


class Masks(Weighs):
    def forward(self, x, mask):
        return self.multiply(x, mask)


def test_a_mask_needs_no_gradient_and_other_data_only_warns():
    inputs = (randn(3, 5), rand(3, 5))
    result = passes(Masks, "grad", inputs=inputs)
    assert [(waiver.rule, waiver.tensors) for waiver in result.waivers] == [
        ("mask_gradient", ("gradient of input 'mask'",))
    ]
    fails(Masks, "grad", init=0.5, inputs=inputs, tensor="gradient of input 'x'")
    fails(Weighs, "grad", inputs=inputs, tensor="gradient of input 'other'")
    expect("warning", Weighs, "grad", inputs=inputs, lenient=True)
    fails(Weighs, "grad", init=0.5, inputs=inputs, lenient=True, tensor="gradient of input 'x'")
