import importlib.util

import pytest
import torch
import torch.nn.functional as F
from helpers import WRONG_OUTPUT, WRONG_X_GRADIENT, Apply, assert_facts, expect, fails, passes, results
from torch import nn

import gradspec
from gradspec import Causal, Incremental, Law, Padding, UsageError, randint, randn

CAUSAL = {"inputs": randn(2, 7, 3), "laws": Causal(dim=1)}


def fft_convolution(x, kernel):
    length = 2 * x.shape[1]
    spectrum = torch.fft.rfft(x, length, dim=1) * torch.fft.rfft(kernel[: x.shape[1]], length, dim=0)
    return torch.fft.irfft(spectrum, length, dim=1)[:, : x.shape[1]]


def test_the_rounding_of_an_fft_is_no_leak():
    passes(lambda: Apply(fft_convolution, (7, 3)), "causality", **CAUSAL)


@pytest.mark.parametrize(
    "leaky",
    [
        lambda x: x.cumsum(1) + 1e-5 * x.roll(-1, 1),
        lambda x: x / x.detach().abs().amax(1, keepdim=True),
        lambda x: x * (x >= x.median(1, keepdim=True).values),
        lambda x: x.cumsum(1) / x.shape[1],
        lambda x: x + (x.flip(1) - x.flip(1).detach()),
    ],
    ids=["faint", "detached scale", "selection", "length", "gradient only"],
)
def test_a_leak_from_the_future_fails(leaky):
    fails(lambda: Apply(leaky), "causality", **CAUSAL)


def test_the_leaking_layer_and_the_positions_are_named_for_token_ids():
    def model():
        look_ahead = Apply(lambda x: x + F.pad(x[:, 2:], (0, 0, 0, min(2, x.shape[1]))))
        return nn.Sequential(nn.Embedding(20, 4), Apply(lambda x: x.cumsum(1)), look_ahead, nn.Linear(4, 4))

    result = fails(model, "causality", inputs=randint(2, 8, high=20), laws=Causal(dim=1), submodule="2", **WRONG_OUTPUT)
    farthest_leaks = [row.rfind("9") - position for position, row in enumerate(result.error_map.rows)]
    assert max(farthest_leaks) == 2


def test_dropout_is_no_leak():
    found = results(lambda: nn.Dropout(0.5), "causality", train_and_eval_differ=True, **CAUSAL)
    assert [each.status for each in found] == ["passed", "passed"]


class Pool(nn.Linear):
    def __init__(self, reduce):
        super().__init__(3, 2)
        self.reduce = reduce

    def forward(self, x, mask):
        return self.reduce(super().forward(x), mask[..., None])


def masked_mean(values, mask):
    return (values * mask).sum(1) / mask.sum(1)


def padded(rows, **options):
    mask = torch.tensor(rows, dtype=torch.bool)
    return {"inputs": (randn(*mask.shape, 3), mask), "laws": Padding("mask", dim=1, **options)}


RIGHT = [[1, 1, 1, 1], [1, 1, 0, 0]]
LEFT = [[1, 1, 1, 1], [0, 0, 1, 1]]


@pytest.mark.parametrize("rows", [RIGHT, LEFT])
def test_padding_changes_no_pooled_output(rows):
    passes(lambda: Pool(masked_mean), "padding", **padded(rows))
    result = fails(Pool, "padding", init=lambda values, mask: (values * mask).mean(1), **padded(rows), **WRONG_OUTPUT)
    assert result.error_map.shape == (1, 2)  # Only a row alone shows it.
    fails(Pool, "padding", init=lambda values, mask: values.mean(1), **padded(rows), **WRONG_OUTPUT)


def test_outputs_at_padded_positions_are_free_but_positions_must_not_count_the_padding():
    passes(lambda: Pool(lambda values, mask: values.cumsum(1)), "padding", **padded(RIGHT))
    numbered = lambda: Pool(lambda values, mask: values + torch.arange(values.shape[1])[:, None])  # noqa: E731
    fails(numbered, "padding", **padded(LEFT), **WRONG_OUTPUT)


def test_a_mask_may_be_true_at_padded_positions():
    inverted = [[0, 0, 0, 0], [0, 0, 1, 1]]
    passes(lambda: Pool(lambda values, mask: masked_mean(values, ~mask)), "padding", **padded(inverted, real=False))


def test_a_gradient_from_padded_positions_fails():
    def leaking_gradient(values, mask):
        return masked_mean(values, mask) + (values - values.detach()).sum(1)

    fails(lambda: Pool(leaking_gradient), "padding", **padded(RIGHT), **WRONG_X_GRADIENT)


def test_a_sample_without_padding_proves_nothing():
    expect("inconclusive", Pool, "padding", init=masked_mean, kind="nothing_compared", **padded([[1, 1], [1, 1]]))


class RunningSum(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)

    def forward(self, x):
        return super().forward(x).cumsum(1)


def stepping(next_state):
    def step(module, state, x):
        output = module(x) + (0 if state is None else state)
        return output, next_state(output)

    return {"inputs": randn(2, 7, 3), "laws": Incremental(step, dim=1)}


def test_any_split_gives_the_output_of_forward():
    passes(RunningSum, "incremental", **stepping(lambda output: output[:, -1:]))


def test_a_state_that_is_right_for_single_steps_only_fails():
    fails(RunningSum, "incremental", **stepping(lambda output: output[:, :1]), **WRONG_OUTPUT)


def folded(scale):
    def call(module, x):
        linear, norm = module
        factor = norm.weight / (norm.running_var + norm.eps).sqrt() if scale else norm.weight
        return (linear(x) - norm.running_mean) * factor + norm.bias

    return call


def test_each_law_is_a_case_of_its_own_at_moved_weights():
    def in_eval_mode(module, x):
        return module.eval()(x)

    laws = [Law("folded", in_eval_mode, folded(True)), Law("unscaled", in_eval_mode, folded(False))]
    found = results(lambda: nn.Sequential(nn.Linear(5, 4), nn.BatchNorm1d(4)), "law", laws=laws)
    assert [(each.sample, each.status) for each in found if each.training] == [
        ("default:folded", "passed"),
        ("default:unscaled", "failed"),
    ]


def test_each_side_of_a_law_may_change_its_own_copy():
    def doubled_weight(module, x):
        module.weight.data *= 2
        return module(x)

    law = Law("linear", doubled_weight, lambda module, x: module(2 * x))
    passes(lambda: nn.Linear(5, 2, bias=False).requires_grad_(False), "law", laws=law)


@pytest.mark.parametrize(
    ("check", "law", "named"),
    [
        ("padding", Padding("msak", dim=1), "mask"),
        ("causality", Causal(dim=5), "5"),
        ("causality", Causal(dim=1, input="ids"), "x"),
        ("causality", Causal(dim=1, output="logits"), "logits"),
    ],
)
def test_a_law_that_names_nothing_real_is_a_bad_entry(check, law, named):
    options = padded(RIGHT) | {"laws": law}
    expect("error", Pool, check, named, init=lambda values, mask: values, kind="bad_entry", **options)


def test_laws_are_records_with_distinct_names():
    with pytest.raises(UsageError, match=r"laws.*'causal'"):
        gradspec.ModuleInfo(nn.Tanh, inputs=randn(3), laws=["causal"])
    with pytest.raises(UsageError, match="'same'"):
        gradspec.ModuleInfo(nn.Tanh, inputs=randn(3), laws=[Law("same", abs, abs)] * 2)


def test_an_entry_without_laws_gets_no_case_of_theirs():
    checks = {each.check for each in results(nn.Tanh, ["laws", "kernels", "forward"])}
    assert not checks & {"causality", "padding", "incremental", "law", "twin"}


def test_check_module_takes_laws():
    with pytest.raises(AssertionError) as raised:
        gradspec.check_module(nn.Softmax(1), torch.randn(2, 4, 3), laws=[Causal(dim=1)], checks="laws", devices="cpu")
    (result,) = raised.value.report.results
    assert result.check == "causality"
    assert_facts(result, **WRONG_OUTPUT)


def test_record_finds_the_batch_axis_and_the_laws_that_hold():
    (entry,) = gradspec.record(RunningSum(), torch.randn(2, 5, 3))
    assert entry.batch_dim == 0
    assert list(entry.laws) == [Causal(dim=1)]
    (entry,) = gradspec.record(nn.Softmax(1), torch.randn(2, 5, 3))
    assert not entry.laws


@pytest.mark.xla
def test_laws_run_on_a_device():
    passes(RunningSum, "causality", device="xla", **CAUSAL)
    fails(lambda: nn.Softmax(1), "causality", device="xla", **CAUSAL, **WRONG_OUTPUT)
    passes(lambda: Pool(masked_mean), "padding", device="xla", **padded(RIGHT))
    passes(RunningSum, "incremental", device="xla", **stepping(lambda output: output[:, -1:]))


@pytest.mark.skipif(importlib.util.find_spec("transformers") is None, reason="transformers is not installed")
def test_a_leak_in_one_layer_of_a_llama_is_named():
    import transformers

    def llama(leak):
        sizes = {"hidden_size": 8, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 12}
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=11, use_cache=False, **sizes))
        model.model.layers[1].mlp.register_forward_hook(lambda _mlp, _args, out: out + leak * out.roll(-1, 1))
        return model

    def result_with(leak):
        entry = gradspec.ModuleInfo(llama, init=leak, inputs=gradspec.randint(2, 6, high=11), laws=Causal(dim=1))
        return gradspec.run(entry, checks="causality", devices="cpu", dtypes="float32").results[0]

    assert result_with(0.0).status == "passed"
    assert_facts(result_with(1e-3), status="failed", submodule="model.layers.1.mlp")
