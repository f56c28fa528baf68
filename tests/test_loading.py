"""`state_dict`, `meta_init` and `registration`: loading as people do, and the warnings of a lenient entry."""

import fractions

import pytest
import torch
from helpers import expect, fails, line_of, passes
from torch import nn


class RedrawsAtFirstCall(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.LazyLinear(2)
        self.calls = 0

    def forward(self, x):
        if not self.calls:
            self.project(x)
            nn.init.normal_(self.project.weight)
        self.calls = 1
        return self.project(x)


class BuildsItsLayerInForward(nn.Module):
    head = None

    def forward(self, x):
        if "head" not in self._modules:
            self._modules["head"] = nn.Linear(x.shape[-1], 2)
        return self._modules["head"](x)


class CentresOnItsFirstBatch(nn.Module):
    def __init__(self, saves_flag):
        super().__init__()
        self.shift = nn.Parameter(torch.zeros(5))
        self.ready = nn.Buffer(torch.tensor(False)) if saves_flag else False

    def forward(self, x):
        if not self.ready:
            self.shift.data.copy_(x.mean(0))
            self.ready = torch.tensor(True) if torch.is_tensor(self.ready) else True
        return x - self.shift


def test_state_is_loaded_before_the_first_call():
    fails(RedrawsAtFirstCall, "state_dict", "before the first call", kind="wrong_value", lenient=True)
    fails(BuildsItsLayerInForward, "state_dict")
    fails(CentresOnItsFirstBatch, "state_dict", "before the first call", init={"saves_flag": False})
    passes(CentresOnItsFirstBatch, "state_dict", init={"saves_flag": True})
    passes(lambda: nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d()), "state_dict")


class HasExtraState(nn.Tanh):
    def __init__(self, extra):
        super().__init__()
        self.extra = extra

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


def test_state_is_loaded_with_weights_only():
    fails(HasExtraState, "state_dict", "weights_only", "Fraction", init={"extra": fractions.Fraction(1, 3)})
    passes(HasExtraState, "state_dict", init={"extra": {"step": 3}})


class RejectsOtherBounds(nn.Module):
    def __init__(self, hides_scale):
        super().__init__()
        self.bounds = nn.Buffer(torch.ones(2))
        self.scale = torch.randn(5) if hides_scale else 2.0
        self.register_load_state_dict_post_hook(self.validate)

    @staticmethod
    def validate(module, _keys):
        if (module.bounds != 1).any():
            raise ValueError("the bounds must be 1")

    def forward(self, x):
        return x * self.scale * self.bounds.sum()


def test_a_module_that_rejects_perturbed_state_is_still_checked():
    result = passes(RejectsOtherBounds, "state_dict", init={"hides_scale": False})
    assert [waiver.rule for waiver in result.waivers] == ["initial_weights_only"]
    fails(RejectsOtherBounds, "state_dict", init={"hides_scale": True}, kind="wrong_value")


class Resets(nn.Module):
    def __init__(self, forgets=""):
        super().__init__()
        self.forgets = forgets
        self.scale = nn.Parameter(torch.ones(5))
        self.shifts = nn.ParameterList([torch.ones(5)])
        self.order = nn.Buffer(torch.arange(5), persistent=False)

    def reset_parameters(self):
        for name, tensor in [*self.named_parameters(), *self.named_buffers()]:
            if name != self.forgets:
                tensor.copy_(torch.arange(5))

    def forward(self, x):
        return x[:, self.order] * self.scale + self.shifts[0]


@pytest.mark.parametrize("name", ["scale", "shifts.0", "order"])
def test_reset_parameters_must_fill_every_own_tensor(name):
    fails(Resets, "meta_init", init={"forgets": name}, tensor=name, source=line_of(Resets.reset_parameters))


def test_reset_parameters_of_sublayers():
    passes(lambda: nn.Sequential(Resets(), nn.BatchNorm1d(5)), "meta_init")
    fails(lambda: nn.Sequential(Resets("scale")), "meta_init", tensor="0.scale")


class HoldsRamp(nn.Module):
    def __init__(self):
        super().__init__()
        self.ramp = torch.arange(5.0)

    def forward(self, x):
        return x * self.ramp.to(x)


class ForgetsToReturn(nn.Linear):
    def to_empty(self, **options):
        super().to_empty(**options)


class SkipsSetupOnMeta(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(5))
        self.order = nn.Buffer(torch.empty(5, dtype=torch.long), persistent=False)
        if not self.scale.is_meta:
            self.order.copy_(torch.arange(5))

    def forward(self, x):
        return x[:, self.order] * self.scale


def test_meta_init_only_warns_if_a_lenient_module_never_claimed_the_device():
    fails(HoldsRamp, "meta_init")
    expect("warning", HoldsRamp, "meta_init", lenient=True)
    fails(ForgetsToReturn, "meta_init", "to_empty returned None", init=(5, 2), lenient=True)
    fails(SkipsSetupOnMeta, "meta_init", "only the parameters", tensor="order", lenient=True)


class HidesLayer(nn.Module):
    def __init__(self, trains):
        super().__init__()
        self.hidden = [nn.Linear(5, 5).requires_grad_(trains)]

    def forward(self, x):
        return self.hidden[0](x)


class HasSpareWeight(nn.Linear):
    def forward(self, x):
        return x @ self.weight.T


class MaySkipItsLayer(nn.Linear):
    def forward(self, x, skips=False):
        return x.sin() if skips else super().forward(x)


def test_a_parameter_that_a_flag_of_forward_skips_is_not_unused():
    passes(MaySkipItsLayer, "registration", init=(5, 2), inputs=(torch.randn(3, 5), True))


class CallsItsArgument(nn.Module):
    def forward(self, x, layer):
        return layer(x)


def test_registration_warns_of_conventions_and_fails_for_lost_weights():
    expect("warning", HidesLayer, "registration", init={"trains": False}, lenient=True)
    fails(lambda: nn.Sequential(HidesLayer(trains=True)), "registration", lenient=True, submodule="0")
    expect("warning", HasSpareWeight, "registration", init=(5, 2), lenient=True)
    fails(HasSpareWeight, "registration", init=(5, 2), tensor="parameter 'bias'")
    passes(CallsItsArgument, "registration", inputs=(torch.randn(3, 5), nn.Linear(5, 2)))
