"""`--against REV`. The tests share one repository and one worker, since starting a worker takes seconds."""

import importlib
import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import gradspec
from gradspec import UsageError
from gradspec._checks.stored.old_worker import end_worker
from gradspec._checks.stored.revisions import baseline_folder
from gradspec._frontends import api

pytestmark = pytest.mark.slow

LAYERS = """
import dataclasses

import torch
from torch import nn

from shop.helpers import activation


@dataclasses.dataclass
class Config:
    width: int = 6
    gain: float = 1.0


class Gate(nn.Module):
    def __init__(self, config, init_values=0.1, inplace=False):
        super().__init__()
        self.up = nn.Linear(config.width, config.width)
        self.side = nn.Linear(config.width, config.width)
        self.gamma = nn.Parameter(torch.full((config.width,), init_values))
        self.register_buffer("table", torch.arange(config.width) / 10)
        self.drop = nn.Dropout(0.25)
        self.gain = config.gain * 1

    def forward(self, x):
        y = activation(self.up(x)) * self.side(x)
        return self.drop(y) * self.gamma * self.gain + self.table


class Mix(nn.Module):
    def __init__(self, **options):
        super().__init__()

    def forward(self, x):
        return x.softmax(-1) + x


class Stack(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.layers = nn.Sequential(Mix(), Gate(config), Mix())

    def forward(self, x):
        return self.layers(x) * torch.bernoulli(torch.full_like(x, 0.9))
"""
ENTRIES = """
from gradspec import ModuleInfo, randn
from shop.layers import Config, Gate, Mix, Stack

entries = [
    ModuleInfo(Gate, init=Config(), inputs=randn(4, 6)),
    ModuleInfo(Mix, inputs=randn(4, 6)),
    ModuleInfo(Stack, init=Config(), inputs=randn(4, 6)),
]
"""
SINGLE_FILE = """
from torch import nn
from gradspec import ModuleInfo, randn

SCALE = 2

class Scale(nn.Module):
    def forward(self, x):
        return SCALE * x

entries = [ModuleInfo(Scale, inputs=randn(3))]
"""
FILES = {
    "src/shop/__init__.py": "from shop.layers import Mix\n",
    "src/shop/helpers.py": "def activation(x):\n    return x.tanh()\n",
    "src/shop/layers.py": LAYERS,
    "src/shop/broken.py": "import a_package_that_is_gone\nfrom torch.nn import Tanh\nclass Old(Tanh): pass\n",
    "single.py": SINGLE_FILE,
    ".gitignore": "__pycache__\nshop_entries*\n*.json\n",
}
UP = "        self.up = nn.Linear(config.width, config.width)\n"
SIDE = "        self.side = nn.Linear(config.width, config.width)\n"


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def git(*words):
    identity = ["-c", "user.name=a", "-c", "user.email=a@example.com", "-c", "commit.gpgsign=false"]
    return subprocess.run(["git", *identity, *words], check=True, capture_output=True, text=True).stdout


def forget_modules():
    for name in [name for name in sys.modules if name.startswith("shop") or name == "single"]:
        del sys.modules[name]


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root := tmp_path_factory.mktemp("repository"))
        patch.syspath_prepend(root)
        patch.syspath_prepend(root / "src")
        patch.setattr(sys, "dont_write_bytecode", True)
        # These two keep the worker between tests. Its code never changes, and each test has its own entries file.
        patch.setattr(api, "end_worker", lambda baseline: None)
        patch.setattr("gradspec._workers.calls._close_if_stale", lambda slot, names: None)
        for path, text in FILES.items():
            write(path, text)
        git("init", "-q")
        git("add", "-A")
        git("commit", "-qm", "first")
        git("tag", "base")
        yield root
        end_worker(baseline_folder("base"))


@pytest.fixture
def checkout(repository):
    yield repository
    forget_modules()
    git("reset", "-q", "--hard", "base")
    git("clean", "-qfd")


def edit(old, new, path="src/shop/layers.py"):
    text = Path(path).read_text()
    assert old in text
    Path(path).write_text(text.replace(old, new))


def add_to_gate(method):
    edit("\n\nclass Mix", textwrap.indent(textwrap.dedent(method), "    ") + "\n\nclass Mix")


def compare(entries=ENTRIES, module=None):
    """Run the entries against the first commit."""
    forget_modules()
    if module is None:
        module = f"shop_entries_{len(list(Path().glob('shop_entries*')))}"
        write(f"{module}.py", entries)
    importlib.invalidate_caches()
    found = importlib.import_module(module).entries
    return gradspec.run(found, checks="snapshot", devices="cpu", dtypes="float32", against="base")


def entries_with(report, status):
    return {result.entry for result in report.results if result.status == status}


def only_finding(report):
    """Return the failure of the outermost model."""
    (finding,) = report.findings
    assert entries_with(report, "failed") == {"Gate", "Stack"}
    return next(result for result in finding.results if result.entry == "Stack")


def line_at(place):
    return Path(place.file).read_text().splitlines()[place.line - 1]


def test_layers_built_in_another_order_pass_in_both_modes_and_the_checkout_is_left_alone(checkout):
    edit(UP + SIDE, SIDE + UP)
    edit("x.softmax(-1) + x", "x + x.exp() / x.exp().sum(-1, keepdim=True)")
    before = git("status", "--porcelain", "--ignored", "--", ":!shop_entries*"), git("diff"), git("reflog")
    report = compare()
    assert [result.status for result in report.results] == ["passed"] * 6
    assert before == (git("status", "--porcelain", "--ignored", "--", ":!shop_entries*"), git("diff"), git("reflog"))


@pytest.mark.parametrize(
    ("old", "new", "phrase"),
    [
        ("* self.side(x)", "+ self.side(x)", "output differs"),
        ("* self.side(x)", "* self.side(x.detach())", "gradient of input 'x'"),
        ("* self.gamma *", "* self.gamma.detach() *", "gradient of parameter 'layers.1.gamma'"),
        ("self.drop(y) *", "(self.drop(y) if self.training else 0.75 * y) *", "output differs"),
        ("self.drop(y) *", "self.drop(y if torch.is_grad_enabled() else -y) *", "without gradients"),
        (
            "torch.full((config.width,), init_values)",
            "torch.ones(config.width)",
            "the constant 1; base the constant 0.1",
        ),
        (SIDE, SIDE[:-1] + "; nn.init.normal_(self.side.weight)\n", "initial values of 'layers.1.side.weight'"),
        ("torch.arange(config.width) / 10", "torch.arange(config.width).flip(0) / 10", "'layers.1.table'"),
        ("init_values))", "init_values), requires_grad=False)", "'layers.1.gamma' is frozen now"),
        ("nn.Dropout(0.25)", "nn.Dropout(0.5)", "draws other random numbers"),
        ("self.side(x)", "self.side(x.T)", "forward raised"),
    ],
)
def test_one_edit_is_one_finding_with_its_layer_and_line(checkout, old, new, phrase):
    edit(old, new)
    result = only_finding(compare())
    assert phrase in result.message
    assert result.place.submodule.startswith("layers.1")
    assert result.place.file == "src/shop/layers.py"
    assert new.strip() in line_at(result.place)


def test_replaying_random_numbers_does_not_hide_another_probability(checkout):
    edit("full_like(x, 0.9)", "full_like(x, 0.3)")
    assert entries_with(compare(), "failed") == {"Stack"}


def test_an_edit_to_a_helper_is_traced_to_the_helper(checkout):
    edit("tanh", "sin", "src/shop/helpers.py")
    result = only_finding(compare())
    assert (result.place.submodule, result.place.file, result.place.line) == ("layers.1", "src/shop/helpers.py", 2)


def test_a_changed_default_of_a_configuration_fails(checkout):
    edit("gain: float = 1.0", "gain: float = 2.0")
    result = only_finding(compare())
    assert result.kind == "wrong_value"
    assert "the default of 'gain' in Config was 1.0, and is now 2.0" in result.message


@pytest.mark.parametrize(
    ("new", "phrase"),
    [(", inplace=True)", "the default of 'inplace'"), (")", "no longer has the option 'inplace'")],
)
def test_a_change_to_an_option_fails_even_if_no_sample_shows_it(checkout, new, phrase):
    edit(", inplace=False)", new)
    report = compare()
    assert entries_with(report, "failed") == {"Gate"}
    assert phrase in report.findings[0].results[0].message


def test_a_rename_without_a_hook_names_both_keys(checkout):
    edit("self.up", "self.lift")
    assert "'layers.1.up.weight' is now 'layers.1.lift.weight'" in only_finding(compare()).message


def test_layers_fused_by_a_load_hook_are_judged_by_their_numbers(checkout):
    edit(UP + SIDE, "        self.both = nn.Linear(config.width, 2 * config.width)\n")
    edit("y = activation(self.up(x)) * self.side(x)", "up, side = self.both(x).chunk(2, -1); y = activation(up) * side")
    add_to_gate("""
        def _load_from_state_dict(self, state, prefix, *rest):
            for name in ("weight", "bias"):
                parts = [state.pop(f"{prefix}{layer}.{name}") for layer in ("up", "side")]
                state[f"{prefix}both.{name}"] = torch.cat(parts)
            super()._load_from_state_dict(state, prefix, *rest)
    """)
    report = compare()
    assert report.ok
    assert not any(result.waivers for result in report.results)
    edit("self.both(x)", "nn.functional.linear(x, self.both.weight, self.both.bias.detach())")
    assert only_finding(compare()).kind in ("wrong_gradient", "missing_gradient")


def test_new_classes_and_options_are_reported_and_hide_nothing(checkout):
    edit("    gain: float = 1.0", "    gain: float = 1.0\n    shift: float = 0.0")
    edit("def __init__(self, **options):", "def __init__(self, twice=False, **options):")
    edit("        super().__init__()\n\n", "        super().__init__()\n        self.twice = twice\n\n")
    edit("x.softmax(-1) + x", "x.softmax(-1) + x * (1 + self.twice)")
    edit("class Stack", "class Fresh(Mix):\n    pass\n\n\nclass Stack")
    edit("config.gain * 1", "config.gain * 3")
    more = """
        ModuleInfo(Fresh, inputs=randn(4, 6)),
        ModuleInfo(Mix, name="Twice", init={"twice": True}, inputs=randn(4, 6)),
        ModuleInfo(Gate, name="Shifted", init=Config(shift=1.0), inputs=randn(4, 6)),
    ]"""
    report = compare(ENTRIES.replace("Config, Gate", "Config, Fresh, Gate").replace("\n]", more))
    assert entries_with(report, "failed") == {"Gate", "Stack"}
    assert entries_with(report, "passed") == {"Mix"}
    assert report.notes == [
        "not compared, as new since base: Fresh, the option 'twice' of Twice, the option 'shift' of Shifted"
    ]


def test_a_new_option_does_not_hide_an_old_one_in_the_same_sample(checkout):
    edit("inplace=False):", "inplace=False, added=False):")
    edit("(config.width,), init_values)", "(config.width,), min(init_values, 0.1))")
    entry = "ModuleInfo(Gate, name='Both', init=dict(config=Config(), init_values=0.5, added=True), inputs=randn(4, 6))"
    report = compare(f"{ENTRIES}\nentries = [{entry}]")
    assert report.results[0].message.startswith("without the new option 'added': the initial values of 'gamma'")


def test_a_class_that_has_moved_is_still_compared(checkout):
    write("src/shop/moved.py", LAYERS.replace("* self.side(x)", "+ self.side(x)"))
    write("src/shop/layers.py", "from shop.moved import Mix\n")
    assert entries_with(compare(ENTRIES.replace("shop.layers", "shop.moved")), "failed") == {"Gate", "Stack"}


def test_a_file_with_both_code_and_entries_is_compared_with_its_old_self(checkout):
    edit("SCALE = 2", "SCALE = 3", "single.py")
    edit("entries = [", "class Added(Scale): pass\nentries = [ModuleInfo(Added, inputs=randn(3)), ", "single.py")
    report = compare(module="single")
    assert (entries_with(report, "failed"), entries_with(report, "skipped")) == ({"Scale"}, {"Added"})


def test_an_old_revision_that_cannot_be_imported_is_an_error(checkout):
    edit("import a_package_that_is_gone\n", "", "src/shop/broken.py")
    report = compare(
        "import gradspec, shop.broken\nentries = gradspec.ModuleInfo(shop.broken.Old, inputs=gradspec.randn(3))"
    )
    assert {result.status for result in report.results} == {"error"}
    assert "a_package_that_is_gone" in report.results[0].message


def test_code_that_is_not_in_the_repository_does_not_pass(checkout):
    report = compare("import gradspec, torch\nentries = gradspec.ModuleInfo(torch.nn.Tanh, inputs=gradspec.randn(3))")
    assert {result.status for result in report.results} == {"inconclusive"}


def test_code_that_git_ignores_is_not_compared_with_itself(checkout):
    assert {result.status for result in compare(SINGLE_FILE).results} == {"inconclusive"}


def test_a_commit_message_accepts_a_change(checkout):
    edit("* self.side(x)", "+ self.side(x)")
    git("commit", "-qam", "Add the branches\n\nGradspec-Accept: Gate")
    report = compare()
    end_worker(baseline_folder("base"))  # With other acceptances, it is another revision with a worker of its own.
    assert report.ok
    assert entries_with(report, "passed") == {"Mix"}
    assert report.notes == ["not compared, as accepted in a commit message: Gate"]


def test_an_unknown_revision_is_bad_usage(checkout):
    with pytest.raises(UsageError, match=r"neither a folder .* nor a git revision"):
        gradspec.run(gradspec.ModuleInfo(lambda: None, name="none", inputs=1), against="no-such-branch")


EDITABLE_FINDER = """
import importlib.util, sys

class Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        return importlib.util.spec_from_file_location(name, {file!r}) if name == "shop" else None

sys.meta_path.append(Finder)
"""


def test_an_editable_install_gets_the_old_code_and_json_goes_to_standard_output(checkout, tmp_path):
    write(tmp_path / "conftest_like_pth.py", EDITABLE_FINDER.format(file=str(checkout / "src/shop/__init__.py")))
    edit("x.softmax(-1) + x", "print('from forward') or x.softmax(-1) - x")
    write("shop_entries_cli.py", "import conftest_like_pth, os\nos.system('echo from a child')\n" + ENTRIES)
    words = ["shop_entries_cli.py", "-k", "Mix", "--check", "snapshot", "--device", "cpu", "--against", "base"]
    paths = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    done = subprocess.run(
        [sys.executable, "-B", "-m", "gradspec", "run", *words, "--json", "-"],
        env=os.environ | {"PYTHONPATH": paths},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1, done.stderr
    assert {result["status"] for result in json.loads(done.stdout)["results"]} == {"failed"}
    assert "from a child" in done.stderr


def test_an_installed_copy_stands_for_the_checkout_unless_it_is_stale(checkout, tmp_path, monkeypatch):
    edit("x.softmax(-1) + x", "x.softmax(-1) - x")
    for path in Path("src/shop").glob("*.py"):
        write(tmp_path / "site-packages/shop" / path.name, path.read_text())
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    assert entries_with(compare(), "failed") == {"Mix", "Stack"}
    edit("x.softmax(-1) - x", "x.softmax(-1) * x")
    assert "differs from the checkout's" in compare().results[0].message


def test_pytest_compares_against_a_revision(checkout):
    suite = (
        "import gradspec\ngradspec.instantiate_device_type_tests(gradspec.suite(entries), globals(), only_for='cpu')"
    )
    write("test_shop.py", ENTRIES + suite)
    write("pytest.ini", "[pytest]\npythonpath = src")
    edit("gain: float = 1.0", "gain: float = 2.0")
    words = ["--gradspec-against", "base", "--gradspec-check", "snapshot", "--gradspec-json", "report.json"]
    done = subprocess.run(
        [sys.executable, "-B", "-m", "pytest", "test_shop.py", *words], capture_output=True, text=True
    )
    assert done.returncode == 1, done.stdout
    report = gradspec.Report.load("report.json")
    assert (entries_with(report, "failed"), entries_with(report, "passed")) == ({"Gate", "Stack"}, {"Mix"})
