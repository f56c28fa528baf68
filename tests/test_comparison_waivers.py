"""Each waiver of the engine is recorded, covers only its own tensors, and hides no bug that is planted beside it."""

import pytest
import torch
from helpers import Apply, custom, fails, passes
from torch import nn

import gradspec
from gradspec import randn


def waived(result):
    return {waiver.rule: waiver.tensors for waiver in result.waivers}


def if_strided(x, then, otherwise=1):
    """Plants a bug that `noncontiguous` must find."""
    return otherwise if x.is_contiguous() else then


def applying(function, *shapes):
    return lambda: Apply(function, *shapes)


@pytest.mark.parametrize(
    "narrow",
    [
        lambda x: 0 * x.detach().mean().bfloat16().numel(),
        lambda x: 0 * len(x.half()),
        lambda x: 1e-5 * x.bfloat16().float(),
    ],
)
def test_a_narrow_tensor_that_hardly_matters_excuses_nothing(narrow):
    fails(applying(lambda x: x.sin() * if_strided(x, 1.001) + narrow(x)), "noncontiguous", tensor="output")


def test_a_narrow_dtype_excuses_only_the_tensors_that_depend_on_it():
    def module(factor):
        def function(x):
            nudged = x.detach() * if_strided(x, 1 + 1e-3)
            return nudged.bfloat16().float(), x.sin() * if_strided(x, factor)

        return applying(function)

    assert waived(passes(module(1), "noncontiguous")) == {"narrow_dtype_inside": ("output[0]",)}
    fails(module(1.001), "noncontiguous", tensor="output[1]")


@pytest.mark.parametrize(("factor", "expect"), [(1, passes), (1 + 1e-7, fails)])
def test_float32_inside_a_kernel_excuses_only_the_tensors_that_depend_on_it(factor, expect):
    kernel = applying(lambda x: (x.detach().float().cos().double(), factor * x.sin()))
    twin = applying(lambda x: (x.detach().cos(), x.sin()))
    result = expect(kernel, "twin", twin=twin, dtypes=torch.float64)
    if expect is passes:
        assert waived(result)["narrow_dtype_inside"] == ("output[0]",)
    else:
        assert result.tensor == "output[1]"


def variance(x):
    return (x * x).mean(-1) - x.mean(-1) ** 2


@pytest.mark.parametrize("garbage", [torch.nan, 50.0])
def test_an_ill_conditioned_twin_does_not_excuse_garbage(garbage):
    def kernel(x):
        return variance(x) + (garbage if x.min() > 50 else 0)

    fails(applying(kernel), "twin", "plus 100", twin=applying(variance), differentiable=False)


def test_an_ill_conditioned_twin_excuses_an_error_like_its_own():
    def kernel(x):
        return variance(x) + (0.02 if x.min() > 50 and x.shape == (3, 5) else 0)

    result = passes(applying(kernel), "twin", twin=applying(variance), differentiable=False)
    assert waived(result)["ill_conditioned"] == ("output",)


def test_a_tiny_gradient_must_not_go_missing():
    def function(x, weight):
        return x.sin() + 1e-10 * if_strided(x, weight.detach(), weight)

    fails(
        applying(function, (5,)), "noncontiguous", kind="missing_gradient", tensor="gradient of parameter 'weights.0'"
    )


def test_none_may_stand_for_a_gradient_that_is_zero():
    def module(factor):
        def function(x, zero, other):
            return x.sin() + 0 * if_strided(x, zero.detach(), zero) + if_strided(x, factor, lambda y: y)(other)

        return applying(function, (5,), (5,))

    result = passes(module(lambda y: y), "noncontiguous")
    assert waived(result) == {"none_for_zero": ("gradient of parameter 'weights.0'",)}
    fails(module(torch.detach), "noncontiguous", "no gradient at all for parameter 'weights.1'")


class Centred(nn.Sequential):
    def __init__(self, offset=0.0):
        super().__init__(nn.BatchNorm2d(4, affine=False), nn.Conv2d(4, 4, 1, bias=False), nn.BatchNorm2d(4))
        self.offset = offset

    def forward(self, x):
        result = super().forward(x)
        if x.dtype != torch.float64:
            self[2].running_mean.data += self.offset
        return result


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("inputs", [randn(2, 4, 8, 8), gradspec.rand(4, 4, 32, 32)])
def test_a_mean_that_is_zero_but_for_rounding_passes(inputs, dtype):
    result = passes(Centred, "precision", inputs=inputs, dtypes=dtype, train_and_eval_differ=False)
    assert "buffer '2.running_mean'" in waived(result)["zero_by_rounding"]


def test_a_running_mean_near_zero_is_held_to_the_rounding_of_its_terms():
    def module():
        return nn.Sequential(Apply(lambda x: x - x.mean(0) + 1e-5), nn.BatchNorm1d(5))

    result = passes(module, "precision", inputs=gradspec.rand(256, 5), train_and_eval_differ=False)
    assert waived(result)["zero_by_rounding"] == ("buffer '1.running_mean'",)


def test_a_gradient_that_a_softmax_cancels_passes_in_bfloat16():
    def function(x, shift):
        lifted = (x - x.min() + 1e-6) ** 1.5  # Noise on the minimum itself would make this NaN.
        return (lifted @ (x + shift).T).softmax(-1)

    result = passes(applying(function, (16,)), "precision", inputs=randn(24, 16), dtypes=torch.bfloat16)
    assert "gradient of parameter 'weights.0'" in waived(result)["zero_by_rounding"]


def test_an_unstable_running_variance_fails():
    class Tracks(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("spread", torch.zeros(3))

        def forward(self, x):
            self.spread = variance(x.detach() + 1000)
            return x.sin()

    fails(Tracks, "precision", tensor="buffer 'spread'")


def test_a_zero_is_still_held_to_its_rounding():
    options = {"inputs": randn(2, 4, 8, 8), "train_and_eval_differ": False}
    fails(lambda: Centred(1e-5), "precision", tensor="buffer '2.running_mean'", **options)


def test_an_unstable_formula_is_no_zero():
    fails(applying(lambda x: x.exp() - 1), "precision", inputs=1e-8 * torch.randn(3, 5), tensor="output")
    fails(applying(lambda x: variance(x + 1e4)), "precision", tensor="output")


def test_a_tie_excuses_only_its_own_indices():
    def module(shift):
        def function(x):
            nudge = torch.arange(2) * 1e-7 * (x.stride(-1) > 1)
            return x.sin(), (x + nudge).argmax(-1) + if_strided(x, shift, 0)

        return applying(function)

    tied = torch.full((3, 2), 0.5)
    assert waived(passes(module(0), "noncontiguous", inputs=tied))["tie"] == ("output[1]",)
    fails(module(5), "noncontiguous", inputs=tied, tensor="output[1]")


def test_tensors_out_of_reach_meet_no_requirement_and_hide_no_other():
    entry = gradspec.ModuleInfo(applying(lambda x: (x.sin(), {x.cos()})), name="Hides", inputs=randn(3))
    report = gradspec.run(entry, checks="grad", devices="cpu", require="grad")
    assert waived(report.results[0]) == {"hidden_tensors": ()}
    assert not report.ok
    doubled = custom(torch.sin, lambda grad, x: 2 * grad * x.cos())
    fails(applying(lambda x: (doubled(x), {x.cos()})), "grad")


class Switched(nn.Module):
    """Its bug shows only once `scale` has left 1, and only while `enabled` stays 1."""

    def __init__(self, is_wrong):
        super().__init__()
        self.register_buffer("enabled", torch.tensor(1.0))
        self.scale = nn.Parameter(torch.ones(5))
        self.table = nn.Parameter(torch.empty(5))
        self.times = custom(torch.mul, lambda grad, x, w: (grad if is_wrong else grad * w, (grad * x).sum(0)))

    def forward(self, x):
        return self.times(x, self.scale) + self.table if self.enabled == 1 else x


def test_weights_that_are_left_alone_or_filled_hide_no_bug_in_the_others():
    result = passes(lambda: Switched(False), "grad")
    assert waived(result) == {"switch_not_perturbed": ("enabled",), "uninitialized_weights_filled": ("table",)}
    fails(lambda: Switched(True), "grad")


@pytest.mark.parametrize("is_wrong", [False, True])
def test_no_verdict_at_the_initial_weights_hides_no_bug_at_others(own_checks, is_wrong):
    @gradspec.register_check("custom_bias", weights="both")
    def check(trial):
        if not trial.build().bias.any():
            raise gradspec.Inconclusive("the bias is zero")
        trial.compare(torch.ones(1) + is_wrong, torch.ones(1))

    if is_wrong:
        fails(nn.LayerNorm, "custom_bias", init=5)
    else:
        result = passes(nn.LayerNorm, "custom_bias", "the bias is zero", init=5)
        assert waived(result) == {"undecided_at_initial_weights": ("weight", "bias")}


@pytest.mark.parametrize("is_wrong", [False, True])
def test_an_input_that_cannot_vary_hides_no_stale_other_input(is_wrong):
    class Remembers(nn.Module):
        first = None

        def forward(self, x, positions):
            if self.first is None and not self.training:
                self.first = x.detach()
            return (self.first if is_wrong and not self.training else x).sin() + positions

    options = {"inputs": (randn(3, 5), torch.arange(5)), "train_and_eval_differ": False}
    if is_wrong:
        fails(Remembers, "training_loop", **options)
    else:
        assert waived(passes(Remembers, "training_loop", **options)) == {"input_not_varied": ("input 'positions'",)}


def test_a_failure_names_all_wrong_tensors(own_checks):
    @gradspec.register_check("custom_many")
    def check(trial):
        with pytest.raises(gradspec.CheckFailed) as caught:
            trial.compare([torch.ones(1) * (index > 0) for index in range(12)], [torch.zeros(1) for _ in range(12)])
        assert caught.value.tensors == tuple(f"output[{index}]" for index in range(1, 12))
        trial.proved()

    passes(nn.Tanh, "custom_many")
