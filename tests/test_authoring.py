import importlib.util
import re
import resource
import runpy
import threading
from collections import Counter
from pathlib import Path

import pytest
import torch
from helpers import ROOT, Apply, cli, passes, python, write
from torch import nn

import gradspec
from gradspec import FunctionInput, ModuleInfo, UsageError, between, one_of, randn
from gradspec._authoring.construction import constructor_call

EXAMPLES = ROOT / "examples"


class Block(nn.Module):
    """It keeps none of its constructor's arguments."""

    def __init__(self, width, hidden, gated=False):
        super().__init__()
        self.up, self.down = nn.Linear(width, hidden), nn.Linear(hidden, width, bias=gated)

    def forward(self, x, scale=1.0):
        return self.down(self.up(x).tanh()) * scale


def test_record_gives_one_sample_for_each_configuration_and_signature():
    model = nn.Sequential(Block(3, 5), Block(3, 5), nn.BatchNorm1d(3), Block(3, 4, gated=True))
    state = {name: each.clone() for name, each in model.state_dict().items()}
    *entries, root = gradspec.record(model, (torch.randn(4, 3),))
    assert root.name == "nn_Sequential"
    assert all(torch.equal(each, state[name]) for name, each in model.state_dict().items())
    assert not any(each._forward_pre_hooks for each in model.modules())
    assert [entry.module_cls for entry in entries] == [Block, nn.Linear, nn.BatchNorm1d]
    samples = entries[0].module_inputs_func(entries[0], "cpu", torch.float32, True, True)
    assert [sample.constructor_input.kwargs for sample in samples] == [
        {"width": 3, "hidden": 5},
        {"width": 3, "hidden": 4, "gated": True},
    ]
    assert torch.equal(samples[1].forward_input.args[0], model[:3](samples[0].forward_input.args[0]))
    assert gradspec.run(entries, checks=["forward", "grad"], devices="cpu").ok


def test_a_submodule_with_unknown_arguments_is_still_checked():
    class Opaque(nn.Module):
        def __init__(self, secret):
            super().__init__()
            self.lock, self.function = threading.Lock(), lambda x: secret(x)

        def forward(self, x):
            return self.function(x)

    entry, _ = gradspec.record(nn.Sequential(Opaque(lambda x: x * x.detach())), torch.randn(3))
    assert [result.status for result in gradspec.run(entry, checks="grad", devices="cpu").results] == ["failed"]


def test_the_search_for_arguments_gives_up_a_guess_that_grows_too_large():
    largest = Counter()

    class Tower(nn.Module):
        def __init__(self, floors, side):
            super().__init__()
            self.limit, self.body = 100_000, nn.Sequential()
            for floor in range(floors - 1):
                largest["floors"] = max(largest["floors"], floor)
                self.body.append(nn.Tanh())
            table = torch.empty(side, side, dtype=torch.int8)
            largest["bytes"] = max(largest["bytes"], 0 if table.is_meta else table.numel())
            self.code = side + 1

    limits = resource.getrlimit(resource.RLIMIT_DATA)
    assert constructor_call(Tower(3, 40)) is None
    assert 2 < largest["floors"] < 20 and 1600 < largest["bytes"] < 10**9
    assert resource.getrlimit(resource.RLIMIT_DATA) == limits


@pytest.mark.slow
def test_the_recorded_file_runs_as_it_is(command):
    assert command("record", str(EXAMPLES / "record_model.py"), "-o", "entries.py")[0] == 0
    assert "FunctionInput(in_features=4, out_features=1, bias=False)" in Path("entries.py").read_text()
    assert command("run", "entries.py", "--check", "values,gradients,contract", "--device", "cpu")[0] == 0
    assert python("record_model.py", cwd=EXAMPLES).returncode == 0


def test_the_recorded_file_says_what_it_leaves_out(command):
    write(
        "model.py",
        """
        import torch
        def build():
            class Local(torch.nn.Tanh): ...
            return torch.nn.Sequential(Local(), torch.nn.LSTM(2, 3, bidirectional=True)), torch.randn(3, 2)
        """,
    )
    assert "has no 'example'" in command("record", "model.py")[1]
    status, output = command("record", "model.py:build")
    assert status == 0 and "# 0 (Local) is left out" in output and "bidirectional=True" in output


@pytest.mark.slow
def test_a_keyword_with_no_source_is_left_out_only_if_forward_runs_without_it(command):
    write(
        "model.py",
        """
        import torch
        class Optional(torch.nn.Module):
            def forward(self, x, then=None):
                return x.sin()
        class Needed(torch.nn.Module):
            def forward(self, x, then=None):
                return then(x)
        class Model(torch.nn.ModuleList):
            def forward(self, x):
                return sum(each(x, then=lambda y: y) for each in self)
        example = Model([Optional(), Needed()]), torch.randn(3, 2)
        """,
    )
    assert command("record", "model.py", "-o", "entries.py")[0] == 0
    entries = runpy.run_path("entries.py")["entries"]
    assert "Optional" in (names := [entry.name for entry in entries]) and "Needed" not in names
    assert gradspec.run(entries, checks="grad", devices="cpu", require="grad").ok


@pytest.mark.skipif(importlib.util.find_spec("transformers") is None, reason="transformers is not installed")
@pytest.mark.parametrize(("model", "layer"), [("Bert", "BertSelfAttention"), ("Llama", "LlamaAttention")])
def test_tiny_transformers_models_can_be_recorded(command, model, layer):
    sizes = "vocab_size=20, hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=12"
    write(
        "model.py",
        f"import torch, transformers as t\n"
        f"example = t.{model}Model(t.{model}Config({sizes})), torch.randint(20, (2, 5))",
    )
    assert " is left out: " not in command("record", "model.py", "-o", "entries.py")[1]
    status, output = command("run", "entries.py", "--check", "forward,grad,state_dict", "--device", "cpu")
    assert status == 0 and layer in output


def test_an_ordinary_run_takes_one_valid_choice_from_the_ranges():
    heads, width = between(1, 3, "heads"), between(1, 2)
    x = randn(2, between(1, 3, "heads") * width)
    passes(nn.MultiheadAttention, "grad", init=(heads * width, heads), inputs=(x, x, x))
    passes(nn.Conv1d, "grad", init=(1, 1, between(1, 9)), inputs=randn(1, between(1, 3)))
    with pytest.raises(UsageError, match="two different ranges are named 'n'"):
        ModuleInfo(Apply, init=FunctionInput(one_of(1, 2, name="n")), inputs=randn(between(1, 3, "n")))


RANGED = """
import torch
from gradspec import *

class Chunked(torch.nn.Module):
    def __init__(self, chunk, exact):
        super().__init__()
        self.chunk, self.exact = chunk, exact

    def forward(self, x):
        whole = len(x) if self.exact or len(x) < 5 else len(x) // self.chunk * self.chunk
        return torch.cat([x[:whole].sin(), x[whole:].sin().detach()])
"""


@pytest.mark.slow
def test_explore_shrinks_to_a_sample_that_can_be_pasted(command):
    write(
        "ranged.py",
        RANGED + "entry = ModuleInfo(Chunked, init=(between(1, 8), one_of(True, False)), inputs=randn(between(1, 30)))",
    )
    status, output = command("explore", "ranged.py", "--check", "forward,grad", "--device", "cpu", "--dtype", "float64")
    pasted = re.search(r"ModuleInput\(.*", output)[0]
    assert status == 1 and "1 of 2 searches" in output
    assert pasted == 'ModuleInput(FunctionInput(2, False), FunctionInput(randn(5)), desc="default")'
    write("pasted.py", RANGED + f"entry = ModuleInfo(Chunked, samples=[{pasted}])")
    assert command("run", "pasted.py", "--check", "grad", "--device", "cpu")[0] == 1
    # Without ranges, the search varies the first sample.
    status, output = command("explore", "pasted.py", "--check", "grad", "--device", "cpu", "--dtype", "float64")
    assert status == 1 and "1 of 1 searches" in output and pasted in output


@pytest.mark.xla
def test_explore_finds_xlas_wrong_upsampling_from_ranges_alone():
    done = cli("explore", EXAMPLES / "ranges.py", "-k", "Upsample", "--check", "device_parity", "--device", "xla")
    assert done.returncode == 1 and 'FunctionInput(scale_factor=1.5, mode="bilinear")' in done.stdout


@pytest.mark.parametrize(
    ("function", "status"),
    [(lambda x: x * torch.rand_like(x), "skipped"), (lambda x: nn.functional.dropout(x, 0.5), "failed")],
    ids=["a sampler", "a dropout that ignores the mode"],
)
def test_a_recorded_entry_declares_randomness_in_eval_mode_unless_it_is_dropout(function, status):
    entry = gradspec.record(Apply(function), torch.randn(4, 3))[-1]
    assert gradspec.run(entry, checks="train_eval", devices="cpu").results[0].status == status
