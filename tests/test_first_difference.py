"""`twin` names the first layer that differs, and its waivers hide no bug beside them."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import gradspec
from gradspec import FunctionInfo, ModuleInfo, Twin, randn

WIDTH = 8


class Norm(nn.Module):
    def __init__(self, eps=1e-5):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(WIDTH))
        self.eps = eps

    def forward(self, x):
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + self.eps) * self.weight


class FusedAttention(nn.Module):
    def __init__(self, bug):
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.out = nn.Linear(WIDTH, WIDTH, bias=False)
        self.bug = bug

    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, -1)
        if self.bug == "detached keys":
            k = k.detach()
        return self.out(F.scaled_dot_product_attention(q, k, v, scale=1.0 if self.bug == "scale" else None))


class PortedBlock(nn.Module):
    def __init__(self, bug):
        super().__init__()
        self.norm = Norm(1e-2 if bug == "eps" else 1e-5)
        self.attention = FusedAttention(bug)
        self.act = nn.Identity() if bug == "no activation" else nn.GELU("tanh" if bug == "gelu" else "none")
        self.bug = bug

    def forward(self, x):
        y = self.act(self.attention(self.norm(x)))
        return y if self.bug == "no residual" else x + y


class Port(nn.Module):
    def __init__(self, bug):
        super().__init__()
        self.blocks = nn.Sequential(PortedBlock(None), PortedBlock(bug), PortedBlock(None))

    def forward(self, x):
        return self.blocks(x)


class SplitAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.o = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))

    def forward(self, x):
        return self.o((self.q(x) @ self.k(x).mT / WIDTH**0.5).softmax(-1) @ self.v(x))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.ln, self.attn, self.gelu = Norm(), SplitAttention(), nn.GELU()

    def forward(self, x):
        return x + self.gelu(self.attn(self.ln(x)))


class Original(nn.Module):
    def __init__(self, _bug):
        super().__init__()
        self.h = nn.ModuleList(Layer() for _ in range(3))

    def forward(self, x):
        for layer in self.h:
            x = layer(x)
        return x


def original_weights(state):
    weights = {}
    for index in range(3):
        q, k, v = state[f"blocks.{index}.attention.qkv.weight"].chunk(3)
        projections = {"q": q, "k": k, "v": v, "o": state[f"blocks.{index}.attention.out.weight"]}
        weights |= {f"h.{index}.attn.{name}.weight": weight for name, weight in projections.items()}
        weights[f"h.{index}.ln.weight"] = state[f"blocks.{index}.norm.weight"]
    return weights


def twin_result(entry, dtype="float32"):
    (result,) = gradspec.run(entry, checks="twin", devices="cpu", dtypes=dtype).results
    return result


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("bug", "layer"),
    [
        ("eps", "blocks.1.norm"),
        ("scale", "blocks.1.attention"),
        ("detached keys", "blocks.1.attention"),
        ("gelu", "blocks.1.act"),
        ("no activation", "blocks.1"),
        ("no residual", "blocks.1"),
    ],
)
def test_the_first_wrong_layer_is_named_under_other_names_and_with_fused_weights(bug, layer, dtype):
    twin = Twin(Original, weights=original_weights)
    entry = ModuleInfo(Port, init=(bug,), inputs=randn(2, 5, WIDTH), twin=twin, train_and_eval_differ=False)
    result = twin_result(entry, dtype)
    assert (result.status, result.place.submodule) == ("failed", layer)
    assert "the twin's 'h.1" in result.message


def waiver_rules(result):
    return {waiver.rule for waiver in result.waivers}


def wrong_from_row_32(x, is_wrong):
    return x.sin() * (2 if is_wrong and len(x) > 32 else 1)


@pytest.mark.parametrize("is_wrong", [False, True])
def test_an_output_that_overflows_in_the_twin_does_not_excuse_another(is_wrong):
    def kernel(x):
        return x.exp(), x.clamp(max=50 if is_wrong else None, min=-1e9)

    entry = FunctionInfo(kernel, inputs=randn(4, 3), twin=lambda x: (x.exp(), x.clone()), differentiable=False)
    result = twin_result(entry)
    assert result.status == ("failed" if is_wrong else "passed")
    assert is_wrong or "twin_not_finite" in waiver_rules(result)


@pytest.mark.parametrize("is_wrong", [False, True])
def test_a_row_of_nan_in_the_twin_does_not_excuse_the_other_rows(is_wrong):
    def with_nan_row(y):
        return torch.cat([y[:1] * torch.nan, y[1:]])

    entry = FunctionInfo(
        lambda x: with_nan_row(wrong_from_row_32(x, is_wrong)),
        name="masked",
        inputs=randn(4, 3),
        twin=lambda x: with_nan_row(x.sin()),
        batch_dim=0,
        differentiable=False,
    )
    assert twin_result(entry).status == ("failed" if is_wrong else "passed")


@pytest.mark.parametrize("is_wrong", [False, True])
def test_a_size_that_the_twin_rejects_does_not_excuse_other_sizes(is_wrong):
    def twin(x):
        if len(x) == 17:
            raise ValueError("not 17 rows")
        return x.sin()

    entry = FunctionInfo(lambda x: wrong_from_row_32(x, is_wrong), name="f", inputs=randn(4, 3), twin=twin, batch_dim=0)
    result = twin_result(entry)
    assert result.status == ("failed" if is_wrong else "passed")
    assert is_wrong or "twin_rejects_call" in waiver_rules(result)


@pytest.mark.parametrize("is_wrong", [False, True])
def test_a_twin_that_draws_only_at_other_sizes_is_still_compared(is_wrong):
    def noisy_if_long(y):
        return y + torch.rand_like(y) if len(y) > 32 else y

    entry = FunctionInfo(
        lambda x: noisy_if_long(wrong_from_row_32(x, is_wrong)),
        name="noisy",
        inputs=randn(4, 3),
        twin=lambda x: noisy_if_long(x.sin()),
        batch_dim=0,
    )
    assert twin_result(entry).status == ("failed" if is_wrong else "passed")
