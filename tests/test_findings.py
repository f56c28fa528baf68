"""One finding for each cause, with a file and a line."""

import inspect
import json
from pathlib import Path

import attrs
import pytest
import torch
from torch import nn

import gradspec
from gradspec import FunctionInfo, FunctionInput, ModuleInfo, ModuleInput, Report, randn
from gradspec._core.faults import Facts, Place
from gradspec._report.files import ReportFiles
from gradspec._report.stored_results import to_json


class Halving(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, cotangent):
        return cotangent / 2


class Affine(nn.Module):
    def __init__(self, frozen=""):
        super().__init__()
        self.frozen = frozen
        self.scale = nn.Parameter(torch.randn(3))
        self.shift = nn.Parameter(torch.randn(3))

    def forward(self, x):
        if self.frozen == "typo":
            return self.scael
        scale = torch.tensor(self.scale.tolist(), dtype=x.dtype) if self.frozen == "scale" else self.scale
        shift = torch.tensor(self.shift.tolist(), dtype=x.dtype) if self.frozen == "shift" else self.shift
        return x * scale + shift


class Projects(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 3)

    def forward(self, x):
        return self.linear(x)


def affine(*options, **more):
    samples = [ModuleInput(FunctionInput(option), FunctionInput(randn(2, 3)), option or "plain") for option in options]
    return ModuleInfo(Affine, samples=samples, **more)


def run(entries, checks="grad"):
    return gradspec.run(entries, checks=checks, devices="cpu")


def line_of(thing):
    return inspect.getsourcelines(thing)[1]


@pytest.fixture(scope="module")
def failure():
    """A failed result to make others from."""
    return attrs.evolve(run(affine("scale")).results[0], facts=Facts(), place=Place())


def sizes(*results):
    return [len(finding.results) for finding in Report(list(results)).findings]


def test_different_bugs_in_one_class_stay_apart_and_name_their_samples():
    report = run(affine("", "scale", "shift", "typo"))
    assert [finding.only_in_samples for finding in report.findings] == [
        {"Affine": [name]} for name in ("scale", "shift", "typo")
    ]
    assert "only with `typo`; other samples of Affine pass" in repr(report)


def test_no_samples_are_named_when_all_show_it():
    assert run(affine("scale")).findings[0].only_in_samples == {}


def test_one_class_is_one_finding_whatever_its_entries_are_called():
    deep = ModuleInfo(lambda: nn.Sequential(nn.Tanh(), Affine("scale")), name="deep", inputs=randn(2, 3))
    assert [len(finding.results) for finding in run([affine("scale", name="alone"), deep]).findings] == [2]


def test_two_classes_of_one_name_are_two_findings(failure):
    places = [Place(submodule="attn", culprit="Attention", module_class=f"{home}.Attention") for home in "aab"]
    results = [attrs.evolve(failure, entry=entry, place=place) for entry, place in zip("xyz", places, strict=True)]
    assert sizes(*results) == [2, 1]


def test_a_named_cause_joins_kinds_and_separates_like_symptoms(failure):
    writes, other = Facts(cause="it writes to its weight"), Facts(cause="a bug of torch")
    same = attrs.evolve(failure, check="train_eval", kind="broken_contract", facts=writes)
    assert sizes(attrs.evolve(failure, facts=writes), same, attrs.evolve(failure, facts=other)) == [2, 1]


def test_one_line_joins_kinds_but_not_an_exception_with_a_wrong_number(failure):
    at_line = attrs.evolve(failure, place=Place(source="model.py:3"))
    contract = attrs.evolve(at_line, entry="other", check="training_loop", kind="broken_contract")
    raised = attrs.evolve(at_line, kind="exception", facts=Facts(exception="RuntimeError: view"))
    claimed = attrs.evolve(raised, check="compile", kind="broken_claim")
    assert sizes(at_line, contract, raised, claimed) == [2, 2]


def test_two_explanations_of_a_wrong_gradient_at_one_line_are_one_finding(failure):
    at_line = attrs.evolve(failure, place=Place(source="model.py:3"))
    assert sizes(*(attrs.evolve(at_line, facts=Facts(cause=cause)) for cause in ("detached", "never trains"))) == [2]


def test_a_cause_named_for_its_entry_is_shared_by_entries_with_the_same_wrong_class(failure):
    results = [
        attrs.evolve(failure, entry=entry, facts=Facts(cause=f"{entry}: no float64"), place=Place(module_class=cls))
        for entry, cls in (("Block", "model.Norm"), ("Net", "model.Norm"), ("Head", "model.Head"))
    ]
    assert sizes(*results) == [2, 1]


def test_a_cause_is_the_same_wherever_and_however_often_an_entry_holds_the_layer(failure):
    def unused(entry, submodule, *names):
        cause = f"{entry}: no gradient reaches " + ", ".join(f"parameter {name!r}" for name in names)
        place = Place(submodule=submodule, module_class="model.MLP")
        return attrs.evolve(failure, entry=entry, facts=Facts(cause=cause), place=place)

    in_stack = unused("Net", "blocks.0.mlp", *(f"blocks.{index}.mlp.{name}" for index in "01" for name in "ab"))
    assert sizes(unused("MLP", "", "a", "b"), in_stack, unused("Block", "mlp", "mlp.c")) == [2, 1]


def test_a_warning_does_not_excuse_a_line_that_fails(failure):
    at_line = attrs.evolve(failure, place=Place(source="model.py:3"))
    warning = attrs.evolve(at_line, status="warning", training=False)
    elsewhere = attrs.evolve(warning, place=Place(source="model.py:9"))
    assert [found.results for found in Report([at_line, warning, elsewhere]).warnings] == [[elsewhere]]


def test_a_vague_result_does_not_tie_two_lines_together(failure):
    located = [attrs.evolve(failure, place=Place(source=f"model.py:{line}")) for line in (3, 9)]
    assert sizes(failure, *located) == [2, 1]


def test_one_changed_layer_is_one_finding_whatever_differs(failure):
    changed = attrs.evolve(failure, check="snapshot", place=Place(module_class="model.Attention"))
    assert sizes(changed, attrs.evolve(changed, entry="Block", kind="wrong_value")) == [2]


def wrong_reference(module, params, x):
    return x


def tanh_factory():
    return nn.Tanh()


@pytest.mark.parametrize(
    ("entry", "line"),
    [
        (affine("typo"), line_of(Affine.forward) + 2),
        (ModuleInfo(Affine, inputs=randn(3), reference_fn=wrong_reference), line_of(Affine)),
        (ModuleInfo(lambda: Projects(), name="made", inputs=randn(3), reference_fn=wrong_reference), line_of(Projects)),
        (ModuleInfo(tanh_factory, inputs=randn(3), reference_fn=wrong_reference), line_of(tanh_factory)),
        (ModuleInfo(Affine, init={"no_such_option": 1}, inputs=randn(3)), line_of(Affine)),
        (FunctionInfo(torch.tanh, inputs=randn(3), twin=torch.sin), inspect.currentframe().f_lineno),
    ],
    ids=["exception", "class", "class from a factory", "factory", "broken entry", "native function"],
)
def test_every_failure_and_error_has_a_file_and_a_line(entry, line, monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[1])
    places = [result.place for result in run(entry, ["forward", "twin"]).results if not result.ok]
    assert {(place.file, place.line) for place in places} == {("tests/test_findings.py", line)}


def test_a_file_outside_the_working_folder_has_an_absolute_path(folder):
    (result,) = run(FunctionInfo(Halving.apply, inputs=randn(3))).results
    assert result.place.file == __file__ and result.place.line in range(line_of(Halving), line_of(Affine))


def test_json_lists_the_findings_and_stays_valid_while_results_are_appended(tmp_path):
    report = run(affine("scale", "", "typo"))
    path = tmp_path / "report.json"
    files = ReportFiles(json=str(path))
    files.begin({})
    counts = []
    for result in report.results:
        files.append([to_json(result)])
        counts.append(len(json.loads(path.read_text())["findings"]))
    assert counts == [1, 1, 2] and Report.load(path).results == report.results
    files.write(report)
    first, _ = json.loads(path.read_text())["findings"]
    assert (first["cases"], first["only_in_samples"]) == ([report.results[0].id], {"Affine": ["scale"]})
    assert first["place"]["line"] == report.results[0].place.line


class DropsAndDetaches(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)

    def forward(self, x):
        return nn.functional.dropout(x, 0.5) @ self.weight.data + self.bias


def test_two_bugs_on_one_line_are_two_findings():
    entry = ModuleInfo(DropsAndDetaches, inputs=randn(4, 3))
    report = gradspec.run(entry, checks=["grad", "train_eval"], devices="cpu")
    assert [finding.results[0].check for finding in report.findings] == ["grad", "train_eval"]


def test_a_finding_names_the_setting_that_its_samples_share():
    def sample(frozen, desc):
        return ModuleInput(FunctionInput(frozen), FunctionInput(randn(2, 3)), desc)

    samples = [sample("", "a=1"), sample("typo", "a=1, b=2, c=3"), sample("typo", "d=4, b=2, a=1")]
    report = gradspec.run(ModuleInfo(Affine, samples=samples), checks="forward", devices="cpu")
    assert report.findings[0].only_in_samples == {"Affine": ["b=2"]}


class OverwritesSavedOutput(nn.Module):
    def forward(self, x):
        return x.relu().mul_(2)


def test_a_long_exception_that_names_the_dtype_is_one_finding():
    entry = ModuleInfo(OverwritesSavedOutput, inputs=randn(2, 3), dtypes=["float32", "float64"])
    report = gradspec.run(entry, checks="noncontiguous", devices="cpu")
    assert [result.status for result in report.results] == ["failed", "failed"]
    assert len(report.findings) == 1
