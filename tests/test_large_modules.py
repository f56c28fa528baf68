"""Large modules get cheaper methods with the same verdicts, and stay within the memory."""

import time

import pytest
import torch
from helpers import Apply, assert_facts, custom, wrong_gradient_of
from torch import nn

import gradspec

WIDTH = 600


slightly_low = custom(torch.mul, lambda g, x, w: (g * w, 0.999 * (g * x).sum(0)))


def block(scale=torch.mul):
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), Apply(scale, (WIDTH,)))


class Residual(nn.Module):
    def __init__(self, inner, join=torch.add):
        super().__init__()
        self.inner = inner
        self.join = join

    def forward(self, x):
        return self.join(x, self.inner(x))


def network(*changed):
    return nn.Sequential(Residual(block()), Residual(block()), *changed, Residual(block()))


def result(module, check, device="cpu", **options):
    x = torch.randn(4, WIDTH, generator=torch.Generator().manual_seed(0))
    (found,) = gradspec.check_module(module, x, checks=check, devices=device, raise_exception=False, **options).results
    return found


@pytest.mark.parametrize("check", ["grad", "gradgrad", "forward_ad", "vmap"])
def test_a_large_correct_module_passes(check):
    assert_facts(result(network(), check), status="passed")


def test_a_wrong_gradient_is_explained_in_its_submodule_under_its_full_name():
    whole = network(Residual(block(slightly_low)))
    calls = []
    whole.register_forward_hook(lambda *_: calls.append(1))
    found = result(whole, "grad")
    assert_facts(found, submodule="2.inner.2", **wrong_gradient_of("2.inner.2.weights.0"))
    assert len(calls) < 12


class NearKinks(nn.Module):
    """Its input lies just beside kinks, as some units of any large ReLU network do."""

    def __init__(self, scale, distances):
        super().__init__()
        self.inner = network(Residual(block(scale)))
        self.kinks = torch.randn(4, WIDTH, generator=torch.Generator().manual_seed(0)).double() + distances

    def forward(self, x):
        return self.inner(x) + (x - self.kinks).relu().to(x.dtype)


ONE_VERY_NEAR = torch.ones(4, WIDTH, dtype=torch.float64)
ONE_VERY_NEAR[1, 2] = 1e-11


@pytest.mark.parametrize("distances", [3e-8, ONE_VERY_NEAR], ids=["near", "within_every_step"])
def test_kinks_beside_the_sample_cost_few_further_passes_and_hide_no_fault(distances):
    whole = NearKinks(torch.mul, distances)
    calls = []
    whole.register_forward_hook(lambda *_: calls.append(1))
    assert_facts(result(whole, "grad"), status="passed")
    assert len(calls) < 30
    faulty = NearKinks(slightly_low, distances)
    assert_facts(result(faulty, "grad"), **wrong_gradient_of("inner.2.inner.2.weights.0"))


def test_a_wrong_gradient_between_submodules_is_found():
    join = custom(torch.add, lambda g, x, y: (g, 0.99 * g))
    assert_facts(
        result(Residual(network(), join), "grad"), status="failed", submodule="", culprit="HandwrittenBackward"
    )


def test_a_gradient_that_looks_intended_is_declared_for_the_whole():
    reverse = custom(torch.clone, lambda g, w: -g)
    whole = network(Residual(block(lambda x, w: x * reverse(w))))
    suggestion = result(whole, "grad").suggestion
    assert_facts(result(whole, "grad", **eval(f"dict({suggestion})")), status="passed")


@pytest.mark.slow
def test_one_wrong_element_of_a_large_second_derivative_is_found():
    def backward(g, x, w):
        of_weight = g.T @ x
        cut = torch.zeros_like(w, dtype=torch.bool)
        cut[7, 9] = True
        return g @ w, torch.where(cut, of_weight.detach(), of_weight)

    whole = Apply(custom(lambda x, w: x @ w.T, backward), (2000, WIDTH))
    assert_facts(result(whole, "grad"), status="passed")
    assert_facts(result(whole, "gradgrad"), status="failed", kind="wrong_gradient")


def test_forward_mode_finds_one_slightly_wrong_rule_among_many_variables():
    class Scales(torch.autograd.Function):
        forward = staticmethod(lambda x, w: x * w)
        setup_context = staticmethod(
            lambda ctx, inputs, _: (ctx.save_for_backward(*inputs), ctx.save_for_forward(*inputs))
        )
        backward = staticmethod(lambda ctx, g: (g * ctx.saved_tensors[1], (g * ctx.saved_tensors[0]).sum(0)))
        jvp = staticmethod(lambda ctx, dx, dw: dx * ctx.saved_tensors[1] + 0.9999 * dw * ctx.saved_tensors[0])

    found = result(network(Residual(block(Scales.apply))), "forward_ad")
    assert_facts(found, status="failed", tensor="tangent of parameter '2.inner.2.weights.0'")


def with_memory(accelerator, free):
    return accelerator(free_memory=lambda _: free)


def test_what_does_not_fit_in_float64_is_checked_by_parts(accelerator):
    device = with_memory(accelerator, 60e6)
    found = result(network(), "grad", device)
    assert found.status == "passed"
    assert "a submodule at a time" in found.message
    assert "repeat an earlier one: 1, 2" in found.message
    assert "a submodule at a time" not in result(network(), "forward", device).message
    faulty = result(network(Residual(block(slightly_low))), "grad", device)
    assert_facts(faulty, status="failed", submodule="2.inner.2")


def test_what_cannot_be_divided_is_refused_before_it_is_copied(accelerator):
    class Uncopied(nn.Linear):
        def __deepcopy__(self, _):
            pytest.fail("it was copied")

    found = result(Uncopied(WIDTH, 2000), "grad", with_memory(accelerator, 5e6))
    assert_facts(found, status="error", kind="out_of_memory")
    assert "needs about 0.077 GB" in found.message


def test_activations_count_towards_the_memory(accelerator):
    wide = nn.Sequential(network(), Apply(lambda x: (x[:, :, None] * x[:, None, :]).repeat(20, 1, 1).sum(0)))
    assert_facts(result(wide, "forward", with_memory(accelerator, 100e6)), status="error", kind="out_of_memory")


def test_a_long_case_is_named_while_it_runs(monkeypatch, capsys):
    monkeypatch.setattr("gradspec._report.heartbeat._SECONDS_BETWEEN_BEATS", 0.02)
    result(Apply(lambda x: time.sleep(0.3) or x), "forward")
    assert "test_forward_Apply_cpu_float32[default], has run for" in capsys.readouterr().err


@pytest.mark.xla
def test_on_an_eager_device_nothing_is_fetched_and_an_instance_stays_there(accelerator):
    """XLA stands in for a GPU: its tensors refuse to mix with those of the CPU."""
    import torch_xla

    def fetch(_self, _tensors):
        pytest.fail("it fetched")

    def in_this_thread(_self):
        return torch.autograd.set_multithreading_enabled(False)

    place = torch_xla.device()
    seen = set()

    def on_device(function):
        return Apply(lambda x, w: seen.add(w.device.type) or function(x, w), (3,)).to(place)

    device = accelerator(torch_device=lambda _self, index=0: place, fetch=fetch, session=in_this_thread)
    checks = ["grad", "gradgrad", "precision", "grad_mode"]
    x = torch.randn(2, 3)
    assert gradspec.check_module(
        on_device(lambda x, w: (x * w).tanh()), x, checks=checks, devices=device, require=checks
    ).ok
    report = gradspec.check_module(on_device(slightly_low), x, checks="grad", devices=device, raise_exception=False)
    assert_facts(report.results[0], **wrong_gradient_of("weights.0"))
    assert seen == {"xla"}
