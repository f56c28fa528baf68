"""The search for samples and their variation, run in this process on classes that this file defines."""

import dataclasses
import runpy
import textwrap
from typing import Literal

import pytest
import torch
from helpers import write
from torch import nn

import gradspec
from gradspec._authoring.entry_file import entry_file
from gradspec._authoring.scan.discovery import Contents, first_draft
from gradspec._authoring.scan.scanning import scanned_drafts


def drafts_of(*kinds):
    contents = Contents([first_draft(kind) for kind in kinds])
    return scanned_drafts(contents, lambda step, items, title, seconds: [step(item) for item in items])


def entries_of(*kinds):
    names = {}
    exec(entry_file(drafts_of(*kinds), "for a test"), names)
    return names["entries"]


def failing_samples(entry, check="forward"):
    results = gradspec.run(entry, checks=check, devices="cpu", dtypes="float32").results
    return {result.sample for result in results if not result.ok}


def options_set(entry):
    return {label for sample in entry.samples for label in sample.desc.split(", ") if label}


# First samples


@dataclasses.dataclass
class ModelConfig:
    vocab_size: int = 50304
    n_embd: int = 768
    n_layer: int = 12
    bias: bool = True


class TakesConfig(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.linear = nn.Linear(config.n_embd, config.n_embd, bias=config.bias)

    def forward(self, x):
        return self.linear(x)


class ListsChoices(nn.Module):
    def __init__(self, mode):
        super().__init__()
        assert mode in ("sum", "mean")
        self.mode = mode

    def forward(self, x):
        if self.mode == "sum":
            return x.sum(1)
        return x.mean(1)


class Downloads(nn.Linear):
    def __init__(self, pretrained: bool = True):
        super().__init__(8, 8)
        assert not pretrained, "this would download weights"


class UnpacksThreeAxes(nn.Module):
    def forward(self, x):
        batch, tokens, width = x.shape
        return x.reshape(batch * tokens, width).sin()


class Saturates(nn.Module):
    def forward(self, x):
        return x.clamp(min=-40, max=-10) + x.clamp(min=2.0) * (x.min() > 1)


def test_a_config_class_is_found_and_made_small():
    (entry,) = entries_of(TakesConfig)
    config = entry.samples[0].constructor_input.kwargs["config"]
    assert isinstance(config, ModelConfig) and config.n_embd == 8
    assert options_set(entry) == {"bias=False"}


def test_choices_come_from_the_source_and_each_gets_a_sample():
    (draft,) = drafts_of(ListsChoices)
    assert (draft.reach.reached, draft.reach.total) == (2, 2)
    assert [sample.options.get("desc") for sample in draft.samples] == [None, "mode='mean'"]


def test_downloads_are_switched_off_and_stay_off():
    (entry,) = entries_of(Downloads)
    assert entry.init.kwargs == {"pretrained": False} and entry.lenient


def test_the_rank_comes_from_the_source():
    (entry,) = entries_of(UnpacksThreeAxes)
    assert len(entry.inputs.args[0].shape) == 3


def row_losses(x, target):
    assert x.shape[0] == target.shape[0]
    errors = x.softmax(-1)
    errors = errors.scatter_add(1, target.unsqueeze(1), torch.full_like(errors, -1))
    return torch.einsum("ij,ij->i", errors, x)


class RowLoss(nn.Module):
    def forward(self, x, target):
        return row_losses(x, target).mean()


def test_a_target_stays_integer_while_the_rank_is_searched():
    (entry,) = entries_of(RowLoss)
    assert not failing_samples(entry)


def test_a_sample_with_a_gradient_is_preferred():
    (entry,) = entries_of(Saturates)
    sample = entry.samples[0].forward_input if entry.samples else entry.inputs
    assert sample.args[0].low > 1


class Bottleneck(nn.Sequential):
    def __init__(self, dim: int):
        super().__init__(nn.Linear(dim, dim // 8), nn.LayerNorm(dim // 8))


def test_a_width_is_not_made_so_small_that_a_normalisation_is_constant():
    (entry,) = entries_of(Bottleneck)
    assert entry.init.kwargs["dim"] >= 16


class RandomShift(nn.Module):
    def __init__(self, p: float = 0.5):
        super().__init__()
        self.p = p

    def forward(self, x):
        return x.roll(1, -1) if torch.rand(()) < self.p else x


def test_an_augmentation_is_always_applied():
    assert entries_of(RandomShift)[0].init.kwargs == {"p": 1.0}


class CannotShrink(nn.Linear):
    def __init__(self):
        super().__init__(8, 300_000)


@pytest.mark.slow
def test_a_module_that_stays_large_gets_only_the_quick_checks_and_says_so():
    (draft,) = drafts_of(CannotShrink)
    assert all(sample.options["quick"] for sample in draft.samples)
    assert "only forward is checked" in entry_file([draft], "for a test")


class Inner(nn.Module):
    def forward(self, x, table):
        return x * table["scale"] + table["shift"]


class Outer(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Inner()

    def forward(self, x):
        return self.inner(x, {"scale": x.sin(), "shift": x.cos()})


@pytest.mark.slow
def test_an_inner_layer_takes_its_sample_from_the_model_that_calls_it():
    assert drafts_of(Inner)[0].problem
    assert [draft.problem for draft in drafts_of(Inner, Outer)] == ["", ""]


# Crashes that are findings


class ZeroesMissingBias(nn.Module):
    def __init__(self, dim: int, qkv_bias: bool = True):
        super().__init__()
        self.qkv = nn.Linear(dim, dim, bias=qkv_bias)
        nn.init.zeros_(self.qkv.bias)

    def forward(self, x):
        return self.qkv(x)


class ReshapesToInputWidth(nn.Module):
    def __init__(self, dim: int, dim_out: int | None = None):
        super().__init__()
        self.linear = nn.Linear(dim, dim_out or dim)

    def forward(self, x):
        return self.linear(x).reshape(x.shape)


class WrongWithOneChoice(nn.Module):
    def __init__(self, pool: Literal["avg", "max"] = "avg"):
        super().__init__()
        self.pool = pool

    def forward(self, x):
        return x.mean(1) if self.pool == "avg" else x.max(1) + 0


class WrongWithTwoFlags(nn.Module):
    def __init__(self, scale: bool = False, shift: bool = False):
        super().__init__()
        self.scale, self.shift = scale, shift

    def forward(self, x):
        if self.scale:
            if self.shift:
                return x * factor  # noqa: F821
            x = x * 2
        return x + self.shift


class MasksAlongTheWrongAxis(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 4)

    def forward(self, x):
        out = self.linear(x)
        return out * torch.ones(len(x)) if self.training else out


class AveragesOverPairs(nn.Module):
    def forward(self, views: list[torch.Tensor]):
        total = sum((a * b).mean() for a in views for b in views if a is not b)
        return (total + views[0].sum() * 0) / (len(views) - 1)


class CrashesAtItsDefaults(nn.Module):
    def __init__(self, dim: int):
        super().__init__()
        self.linear = nn.Linear(dim, dim, in_features=dim)

    def forward(self, x):
        return self.linear(x)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "sample"),
    [
        (ZeroesMissingBias, "qkv_bias=False"),
        (ReshapesToInputWidth, "dim_out=16"),
        (WrongWithOneChoice, "pool='max'"),
        (WrongWithTwoFlags, "scale=True, shift=True"),
        (MasksAlongTheWrongAxis, "batch of 8"),
        (AveragesOverPairs, "lists of 1"),
        (CrashesAtItsDefaults, "default"),
    ],
)
def test_a_crash_is_kept_under_its_smallest_difference(kind, sample):
    assert failing_samples(entries_of(kind)) == {sample}


# Crashes that are none


class RejectsTheFlag(nn.Module):
    def __init__(self, fused: bool = False):
        super().__init__()
        if fused:
            raise ValueError("there is no fused form yet")

    def forward(self, x):
        return x.sin()


class NeedsAnotherLayout(nn.Module):
    def __init__(self, dim: int, use_conv: bool = False):
        super().__init__()
        self.layer = nn.Conv2d(dim, dim, 1) if use_conv else nn.Linear(dim, dim)

    def forward(self, x):
        return self.layer(x)


class NeedsAnotherArgument(nn.Module):
    def __init__(self, guided: bool = False):
        super().__init__()
        self.guided = guided

    def forward(self, x, guidance=None):
        return x * guidance if self.guided else x.sin()


class NeedsCertainKeys(nn.Module):
    def __init__(self, conditioned: bool = False):
        super().__init__()
        self.conditioned = conditioned

    def forward(self, x, conditions: dict[str, torch.Tensor] | None = None):
        return x * (conditions or {}).get("resolution").mean() if self.conditioned else x.sin()


class Residual(nn.Module):
    def __init__(self, dim: int, out_features: int | None = None):
        super().__init__()
        self.linear = nn.Linear(dim, out_features or dim)

    def forward(self, x):
        return x + self.linear(x)


class BaseOfOthers(nn.Module):
    def forward(self, x):
        return self.body(x)


@pytest.mark.parametrize("kind", [RejectsTheFlag, NeedsAnotherLayout, NeedsAnotherArgument, NeedsCertainKeys, Residual])
def test_a_guess_that_does_not_fit_is_no_finding(kind):
    assert failing_samples(entries_of(kind)) == set()


def test_an_option_that_needs_other_inputs_gets_them():
    assert "use_conv=True" in options_set(entries_of(NeedsAnotherLayout)[0])
    assert "guided=True" in options_set(entries_of(NeedsAnotherArgument)[0])


def test_a_crash_that_is_left_out_is_named_in_the_file():
    assert "# Residual: out_features=16: RuntimeError" in entry_file(drafts_of(Residual), "for a test")


def test_a_base_class_that_lacks_a_layer_is_left_out_and_not_blamed():
    assert "body" in drafts_of(BaseOfOthers)[0].problem


# Which checks a sample gets


class WrongGradientInOneBranch(nn.Module):
    def __init__(self, fast: bool = False, negate: bool = False):
        super().__init__()
        self.fast, self.sign = fast, 1 - 2 * negate

    def forward(self, x):
        if self.fast:
            return torch.tensor(x.tolist(), dtype=x.dtype) * x
        return self.sign * x * x


class DropsOutInEvalMode(nn.Module):
    def __init__(self, dropout: float = 0.0):
        super().__init__()
        self.dropout = dropout

    def forward(self, x):
        return nn.functional.dropout(x, self.dropout)


class RunningSum(nn.Module):
    def __init__(self, bidirectional: bool = False):
        super().__init__()
        self.bidirectional = bidirectional

    def forward(self, x):
        _, _, _ = x.shape
        if self.bidirectional:
            return x.cumsum(1) + x.flip(1).cumsum(1)
        return x.cumsum(1)


def test_only_samples_that_reach_new_code_get_the_costly_checks():
    (entry,) = entries_of(WrongGradientInOneBranch)
    assert {sample.desc: sample.quick for sample in entry.samples} == {
        "": False,
        "fast=True": False,
        "negate=True": True,
    }
    results = gradspec.run(entry, checks="grad", devices="cpu").results
    assert {result.sample: result.ok for result in results} == {"default": True, "fast=True": False}


def test_a_dropout_rate_of_zero_hides_nothing():
    assert failing_samples(entries_of(DropsOutInEvalMode), "train_eval") == {"dropout=0.25"}


def test_an_inferred_law_is_checked_only_where_it_held():
    (entry,) = entries_of(RunningSum)
    results = gradspec.run(entry, checks="causality", devices="cpu", dtypes="float32").results
    assert [result.status for result in results] == ["passed", "skipped"]


def test_classes_of_one_name_get_names_from_their_modules():
    drafts = drafts_of(UnpacksThreeAxes) * 2
    assert 'name="TestVariationUnpacksThreeAxes"' in entry_file(drafts, "for a test")


# The commands

HEAD = """
import torch
from torch import nn

class Head(nn.Module):
    def __init__(self, dim: int, bias: bool = True):
        super().__init__()
        self.linear = nn.Linear(dim, 3, bias=bias)
        nn.init.zeros_(self.linear.bias)

    def forward(self, x):
        if x.dim() == 4:
            x = x.mean((2, 3))
        return self.linear(x)
"""


@pytest.mark.slow
def test_check_takes_a_file_and_keeps_its_entries(command, folder):
    (folder / "models").mkdir()
    write("models/head.py", HEAD)
    status, output = command("check", "models/head.py:Head", "--check", "forward", "--device", "cpu", "-o", "kept.py")
    assert status == 1 and "only with `bias=False`" in output and "2 of 2 branches" in output
    assert [entry.name for entry in runpy.run_path("kept.py")["entries"]] == ["Head"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["head.py:Haed"], "unknown class 'Haed'"),
        (["head.py:torch"], "give --input"),
        (["nowhere.py"], "no such file"),
        (["head.py", "--init", "8"], "go with --input"),
    ],
)
def test_check_says_what_is_wrong_with_its_target(command, words, cause):
    write("head.py", HEAD)
    status, output = command("check", *words)
    assert status == 2 and cause in output


def test_explore_needs_no_ranges(command):
    entry = (
        "import gradspec\nentry = gradspec.ModuleInfo(Head, init=8, inputs=gradspec.randn(3, 8), dtypes='float32')\n"
    )
    write("entries.py", textwrap.dedent(HEAD) + entry)
    status, output = command("explore", "entries.py", "--check", "forward", "--device", "cpu", "-n", "0")
    assert status == 1
    assert 'ModuleInput(FunctionInput(dim=8, bias=False), FunctionInput(randn(3, 8)), desc="bias=False")' in output
