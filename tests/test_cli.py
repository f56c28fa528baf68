import importlib.util
import json
import shlex
from pathlib import Path
from xml.etree import ElementTree

import attrs
import pytest
from commands import counts, ending
from helpers import ROOT, cli, write

from gradspec import Report

LAYERS = """
import torch
from gradspec import FunctionInput, ModuleInfo, ModuleInput, randn

class Scale(torch.nn.Module):
    def __init__(self, cut):
        super().__init__()
        self.cut = cut

    def forward(self, x):
        return 2 * (x.detach() if self.cut else x)

alone = ModuleInfo(torch.nn.Tanh, inputs=randn(3))
listed = [ModuleInfo(Scale, samples=[
    ModuleInput(FunctionInput(cut), FunctionInput(randn(3)), name)
    for name, cut in [("good", False), ("it's <b>$(cut)", True), ("cut too", True)]
])]
"""
GRAD = ["layers.py", "--check", "grad", "--device", "cpu"]


@pytest.fixture(autouse=True)
def _layers(folder):
    write("layers.py", LAYERS)


def test_run_shows_a_matrix_failures_by_cause_and_a_summary(command):
    status, output = command("run", *GRAD)
    assert status == 1
    assert output.splitlines()[:3] == ["         gradients", "nn_Tanh  .", "Scale    F"]
    assert output.count("FAILED") == 1 and "the same in 1 more" in output
    assert "if intended: differentiable=False" in output
    assert output.splitlines()[-1] == "2 failed, 2 passed"


@pytest.mark.parametrize(
    ("expression", "count"),
    [("TANH or (good and not cut)", 2), ("tanh or good and cut", 1), ("not not it's", 1), ("not scale or too]", 2)],
)
def test_k_selects_by_parts_of_ids(command, expression, count):
    assert sum(ending(command, "run", *GRAD, "-k", expression)[1].values()) == count


def test_the_printed_command_runs_exactly_that_case(command):
    command("run", *GRAD, "--seed", "5", "--json", "all.json")
    failure = next(result for result in Report.load("all.json").results if result.status == "failed")
    command(*shlex.split(failure.again)[1:], "--json", "one.json")
    assert Report.load("one.json").results == [failure]


def test_list(command):
    write("pyproject.toml", "[tool.gradspec]\nworkers = 0")
    assert command("list", *GRAD)[1].splitlines()[-1] == "2 entries, 4 cases"
    assert command("list", *GRAD, "--cases")[1].splitlines()[0] == "test_grad_nn_Tanh_cpu_float64[default]"


def test_only_a_run_that_asks_for_xla_says_that_it_is_missing(command):
    assert "XLA was not tested" not in command("run", "layers.py", "--check", "repr")[1]
    if importlib.util.find_spec("torch_xla") is None:
        assert command("run", "layers.py", "--check", "repr,spmd")[1].count("XLA was not tested") == 1


def test_all_three_files_are_written(command):
    command("run", *GRAD, "--json", "r.json", "--junit", "r.xml", "--html", "r.html")
    data = json.loads(Path("r.json").read_text())
    assert data["format"] == 1 and data["environment"]["seed"] == 0 and len(data["results"]) == 4
    assert ElementTree.parse("r.xml").find("testsuite").get("failures") == "2"
    assert "cut too" in Path("r.html").read_text()
    assert sorted(path.name for path in Path().glob("*r.*")) == ["r.html", "r.json", "r.xml"]


def test_shards_merge_into_the_whole(command):
    command("run", *GRAD, "--json", "whole.json")
    for shard in "123":
        command("run", *GRAD, "--shard", f"{shard}/3", "--json", f"{shard}.json")
    assert command("merge", "1.json", "3.json", "--json", "part.json")[0] == 1
    assert not Report.load("part.json").complete
    command("merge", "1.json", "2.json", "3.json", "--json", "merged.json")
    assert set(Report.load("merged.json").results) == set(Report.load("whole.json").results)
    command("run", *GRAD, "--seed", "1", "--json", "other.json")
    assert command("merge", "1.json", "other.json")[0] == 2


def test_diff_shows_what_broke_and_what_was_fixed(command):
    write("fixed.py", LAYERS.replace("x.detach() if self.cut else x", "x"))
    command("run", *GRAD, "--json", "broken.json")
    command("run", "fixed.py", *GRAD[1:], "--json", "fixed.json")
    status, output = command("diff", "fixed.json", "broken.json")
    assert status == 1 and output.splitlines()[-1] == "2 broke"
    status, output = command("diff", "broken.json", "fixed.json")
    assert status == 0 and "failed -> passed" in output


def test_drafted_rules_accept_the_findings_and_stay_strict(command):
    write("broken.py", "import torch, gradspec\ne = gradspec.ModuleInfo(torch.nn.Linear, inputs=1)")
    write("fixed.py", LAYERS.replace("x.detach() if self.cut else x", "x"))
    write("raises.py", LAYERS.replace("x.detach()", "x[7]"))
    command("run", "broken.py", *GRAD, "--json", "r.json")
    assert [command("draft", "r.json", "-o", "known.toml")[0] for _ in range(2)] == [0, 2]
    known = [*GRAD[1:], "--rules", "known.toml", "--seed", "9"]
    assert ending(command, "run", "broken.py", "layers.py", *known) == (0, {"xfailed": 3, "passed": 2})
    for changed in ("fixed.py", "raises.py"):
        assert ending(command, "run", changed, *known) == (1, {"failed": 2, "passed": 2})
    assert command("run", "layers.py", *known, "--no-rules")[0] == 1


def test_settings_come_from_pyproject(command):
    write("pyproject.toml", '[tool.gradspec]\ntargets = "layers.py"\nCheck = "GRAD"\ndevices = ["cpu"]\n')
    assert ending(command, "run") == (1, {"failed": 2, "passed": 2})
    assert command("run", "--check", "repr")[0] == 0
    write("pyproject.toml", '[tool.gradspec]\nchecks = "gard"\n')
    assert "pyproject.toml, [tool.gradspec]: unknown check 'gard'" in command("run", "layers.py")[1]


def test_audit_lists_what_is_not_needed(command):
    write(
        "opted.py",
        """
        from gradspec import ModuleInfo, randn, skip
        from layers import Scale
        entries = [
            ModuleInfo(Scale, name="Mended", init=False, inputs=randn(2), supports_vmap=False,
                       skips=skip("grad", reason="old")),
            ModuleInfo(Scale, name="Cut", init=True, inputs=randn(2), skips=skip("grad", reason="still")),
        ]
        """,
    )
    write("rules.toml", 'format = 1\n[[rule]]\naction = "skip"\nentry = "Gone"\nreason = "r"\n')
    status, output = command("audit", "opted.py", "--device", "cpu", "--rules", "rules.toml")
    assert status == 1 and "still" not in output
    for line in (
        "not needed: entry Mended: skip('grad'",
        "Mended: supports_vmap=False",
        "matches nothing: rules.toml, rule 1",
    ):
        assert line in output
    assert command("audit", "layers.py", "--device", "cpu")[0] == 0


BAD_USAGE = [
    (["run", "absent.py"], "absent.py: no such file"),
    (["run", "no.such.module"], "no such file or module"),
    (["run", "raises.py"], "raises.py failed to import: ZeroDivisionError"),
    (["run", "empty.py"], "has no ModuleInfo entry"),
    (["run", "bad_entry.py"], "entry nn_ReLU: unknown option 'input'"),
    (["run", *GRAD, "--json", "absent/r.json"], "cannot write absent/r.json"),
    (["run", "--json", "layers.py"], "will not write a report over layers.py"),
    (["run", *GRAD, "-k", "nothing"], "no case matches"),
    (["run", *GRAD, "-k", "a and"], "is not an expression"),
    (["run", *GRAD, "-k", "a (b)"], "is not an expression"),
    (["run", *GRAD, "--shard", "3/2"], "--shard must be"),
    (["run", *GRAD, "--case", "test_grad_Scale_cpu_float64[god]"], "did you mean"),
    (["run", *GRAD, "--timeout", "-1"], "timeout must be a positive"),
    (["run", "layers.py", "--dtype", "float33"], "did you mean 'float32'"),
    (["run", "--colour"], "unrecognized arguments"),
    (["diff", "newer.json", "newer.json"], "format 2, newer than"),
    (["merge", "layers.py"], "is not a gradspec report"),
]


def write_bad_files():
    write("raises.py", "1 / 0")
    write("empty.py", "")
    write("bad_entry.py", "import torch, gradspec\ngradspec.ModuleInfo(torch.nn.ReLU, inputs=(), input=1)")
    write("newer.json", '{"format": 2}')


@pytest.mark.parametrize(("words", "cause"), BAD_USAGE)
def test_bad_usage_gets_one_line_and_status_2(command, words, cause):
    write_bad_files()
    status, output = command(*words)
    assert status == 2 and cause in output and output.count("\n") == 1


@pytest.mark.slow
@pytest.mark.parametrize(("words", "cause"), [BAD_USAGE[at] for at in (2, 5)])
def test_bad_usage_of_the_real_command(folder, words, cause):
    write_bad_files()
    done = cli(*words)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1) and cause in done.stderr


def test_the_custom_backward_example(command):
    assert ending(command, "run", str(ROOT / "examples/custom_backward.py"), *GRAD[1:])[0] == 1
    assert counts() == {"failed": 1, "passed": 1}
    wrong = Report.load("report.json").results[0]
    assert (wrong.kind, wrong.place.submodule, wrong.place.culprit) == ("wrong_gradient", "1", "AddBiasBackward")


SOUND = ["layers.py", "--check", "repr,grad", "--device", "cpu", "-k", "tanh or good"]


def test_shards_divide_the_cases_alike_in_whatever_order_the_entries_come(command):
    write("reordered.py", "from layers import listed, alone")
    command("run", *GRAD, "--shard", "1/2", "--json", "1.json")
    command("run", "reordered.py", *GRAD[1:], "--shard", "2/2", "--json", "2.json")
    assert ending(command, "merge", "1.json", "2.json") == (1, {"failed": 2, "passed": 2})


def test_shards_that_do_not_add_up_to_their_selection_are_not_green(command):
    for shard in "12":
        command("run", *SOUND, "--shard", f"{shard}/2", "--json", f"{shard}.json")
    command("run", *SOUND, "-k", "tanh", "--shard", "2/2", "--json", "other.json")
    assert command("merge", "1.json", "2.json")[0] == 0
    assert command("merge", "1.json", "other.json")[0] == 1
    second = Report.load("2.json")
    attrs.evolve(second, results=second.results[1:]).save("2.json")
    assert command("merge", "1.json", "2.json")[0] == 1


def test_diff_does_not_accept_a_part_of_a_run(command):
    command("run", *SOUND, "--json", "whole.json")
    command("run", *SOUND, "--shard", "1/2", "--json", "shard.json")
    whole = Report.load("whole.json")
    attrs.evolve(whole, results=whole.results[:1], complete=False).save("cut.json")
    assert [command("diff", "whole.json", f"{new}.json")[0] for new in ("whole", "cut", "shard")] == [0, 1, 1]


@pytest.mark.parametrize("output", ["1.json", "2.json"])
def test_merge_writes_over_no_shard(command, output):
    for shard in "12":
        command("run", *SOUND, "--shard", f"{shard}/2", "--json", f"{shard}.json")
    before = Path(output).read_text()
    assert command("merge", "--json", output, "2.json")[0] == 2
    assert Path(output).read_text() == before
    assert [command("merge", "1.json", "2.json", "--json", "all.json")[0] for _ in range(2)] == [0, 0]


@pytest.mark.parametrize("form", ["--json", "--junit", "--html"])
def test_a_report_replaces_only_a_report(command, form):
    for typed in ('{"format": 1, "size": 64}', "<html><testsuite name='mine'/></html>"):
        assert command("run", *SOUND, form, write("mine", typed))[0] == 2
        assert Path("mine").read_text() == typed
    assert [command("run", *SOUND, form, "report")[0] for _ in range(2)] == [0, 0]


def test_a_required_check_must_run_somewhere_in_the_whole_run(command):
    rule = 'format = 1\n[[rule]]\naction = "skip"\ncheck = "grad"\nreason = "r"\n'
    everywhere = [*SOUND, "--require", "gradients", "--rules", write("all.toml", rule)]
    assert ending(command, "run", *everywhere) == (1, {"inconclusive": 2, "passed": 2})
    for rules, status in (("all.toml", 1), (write("one.toml", rule + 'entry = "Scale"'), 0)):
        for shard in "12":
            assert command("run", *everywhere[:-1], rules, "--shard", f"{shard}/2", "--json", f"{shard}.json")[0] == 0
        assert command("merge", "1.json", "2.json")[0] == status
    assert command("run", *SOUND, "-k", "repr", "--require", "grad")[0] == 2


@pytest.mark.slow
def test_the_default_target_is_what_the_package_exports(command, monkeypatch):
    monkeypatch.chdir(ROOT)
    listed = command("list", "--check", "repr", "--device", "cpu")[1]
    assert "nn_Upsample " in listed and "nn_Upsample_nearest" not in listed


def test_a_deselected_module_is_never_called(command):
    write("layers.py", LAYERS.replace("return 2 *", "open('called', 'w'); return 2 *"))
    assert command("run", *GRAD, "-k", "Tanh")[0] == 0
    assert not Path("called").exists()
