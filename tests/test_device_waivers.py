"""Each waiver of the kernel and edge-value checks is recorded, and a bug beside its trigger still fails."""

import torch
from helpers import Apply, expect, fails, passes
from torch import nn


def rules(result):
    return {waiver.rule for waiver in result.waivers}


def operator(name, function, has_fake=True):
    def kernel(x: torch.Tensor) -> torch.Tensor:
        return function(x)

    made = torch.library.custom_op(f"waivers::{name}", kernel, mutates_args=())
    made.register_autograd(lambda ctx, cotangent: 2 * cotangent)
    if has_fake:
        made.register_fake(lambda x: x.new_empty(x.shape))
    return lambda: Apply(lambda x: made(x))


def needing_dense(x):
    if not x.is_contiguous():
        raise ValueError("rows must be adjacent")
    return x


def test_an_operator_without_a_fake_must_still_keep_to_its_schema():
    assert rules(passes(operator("plain", lambda x: 2 * x, has_fake=False), "custom_ops")) == {"operator_without_fake"}
    fails(operator("writes", lambda x: x.mul_(2).clone(), has_fake=False), "custom_ops", "schema")


def test_only_a_deliberate_rejection_of_a_layout_is_waived():
    assert rules(passes(operator("rejects", lambda x: 2 * needing_dense(x)), "custom_ops")) == {"layout_rejected"}
    fails(operator("rejects_and_writes", lambda x: needing_dense(x).mul_(2).clone()), "custom_ops", "schema")
    fails(operator("typo", lambda x: 2 * (x if x.is_contiguous() else x.dense())), "custom_ops", "AttributeError")


def rejecting_no_rows(x):
    if not len(x):
        raise ValueError("no rows")
    return x


def length(x):
    return x.square().sum(-1).sqrt()


def test_a_rejected_edge_value_excuses_no_other():
    assert rules(passes(Apply, "edge_values", init=rejecting_no_rows)) == {"edge_value_rejected"}
    fails(Apply, "edge_values", init=lambda x: length(rejecting_no_rows(x)), kind="not_finite")
    fails(Apply, "edge_values", init=lambda x: x if x.any() else x.zeros(), raised="AttributeError")


def test_a_masked_output_does_not_turn_off_the_gradients_at_edge_values():
    mask = torch.tensor([0, 0, -torch.inf])
    passes(Apply, "edge_values", init=lambda x: x + mask[:, None])
    fails(Apply, "edge_values", init=lambda x: length(x) + mask, kind="not_finite")


class Steep(nn.Module):
    def __init__(self, has_bug):
        super().__init__()
        self.has_bug = has_bug

    def forward(self, x, y):
        steep = (x.float() / (x.float().abs() + 1e-6)).to(x.dtype)
        return steep, length(y) if self.has_bug else y


def test_a_gradient_that_overflows_float16_excuses_no_other():
    options = {"inputs": (torch.randn(3, 5), torch.randn(3, 5)), "dtypes": "float16"}
    assert "gradient_overflows" in rules(passes(Steep, "edge_values", init={"has_bug": False}, **options))
    fails(Steep, "edge_values", init={"has_bug": True}, tensor="gradient of input 'y'", **options)


class LeavesItsWeightEmpty(nn.Module):
    def __init__(self, reads_new_memory):
        super().__init__()
        self.weight = nn.Parameter(torch.empty(5))
        self.allocate = torch.empty if reads_new_memory else torch.zeros

    def forward(self, x):
        return x * self.weight + self.allocate(5)


def test_an_unfilled_weight_warns_for_a_lenient_entry_and_excuses_nothing_in_forward():
    expect("warning", LeavesItsWeightEmpty, "uninitialized", init={"reads_new_memory": False}, lenient=True)
    fails(LeavesItsWeightEmpty, "uninitialized", init={"reads_new_memory": True}, lenient=True, kind="wrong_value")
