import json
import shutil
from pathlib import Path

import pytest
import torch
from commands import ending
from helpers import ROOT, write
from torch import nn

import gradspec
from gradspec import ModuleInfo, randn

LAYERS = """
from torch import nn
from gradspec import ModuleInfo, randn

def block():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.3), nn.GELU())

entry = ModuleInfo(block, inputs=randn(5, 3), train_and_eval_differ=True, dtypes=["float32", "bfloat16"])
"""


def replayed(folder, last=nn.GELU, momentum=0.1, device="cpu", **options):
    def block():
        return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4, momentum=momentum), nn.Dropout(0.3), last())

    facts = {"inputs": randn(5, 3), "train_and_eval_differ": True, "dtypes": ["float32", "bfloat16"]} | options
    return gradspec.run(ModuleInfo(block, **facts), checks="snapshot", devices=device, seed=7, against=folder).results


def statuses(results):
    return {each.status for each in results}


@pytest.fixture
def saved(command):
    write("layers.py", LAYERS)
    write("pyproject.toml", "[tool.gradspec]\nworkers = 0")
    assert command("snapshot", "layers.py", "-o", "saved")[0] == 0
    return Path("saved")


@pytest.mark.slow
def test_a_mode_that_was_found_out_is_stored_and_replayed(command):
    found_out = LAYERS.replace("train_and_eval_differ=True, ", "")
    write("layers.py", found_out)
    assert command("snapshot", "layers.py", "-o", "saved")[0] == 0
    assert statuses(replayed("saved", train_and_eval_differ=None)) == {"passed"}

    class OtherInEval(nn.GELU):
        def forward(self, x):
            return super().forward(x) + (not self.training)

    changed = replayed("saved", OtherInEval, train_and_eval_differ=None, dtypes="float32")
    assert [each.status for each in changed] == ["passed", "failed"]


class ByErf(nn.Module):
    def forward(self, x):
        return (0.5 * x.float() * (1 + torch.erf(x.float() / 2**0.5))).to(x.dtype)


class WithoutGradient(nn.GELU):
    def forward(self, x):
        return x + (super().forward(x) - x).detach()


def test_a_refactoring_that_keeps_the_numbers_passes_under_another_seed(saved):
    assert statuses(replayed(saved, ByErf)) == {"passed"}
    assert {path.suffix for path in saved.iterdir()} == {".json", ".safetensors"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "kind", "tensor"),
    [
        ({"last": lambda: nn.GELU("tanh")}, "wrong_value", "output"),
        ({"last": WithoutGradient}, "wrong_gradient", "gradient"),
        ({"momentum": 0.2}, "wrong_value", "running_"),
    ],
)
def test_changed_outputs_gradients_and_buffers_fail(saved, change, kind, tensor):
    result = replayed(saved, **change)[0]
    assert (result.status, result.kind) == ("failed", kind) and tensor in result.tensor


def test_a_snapshot_whose_results_were_removed_fails(saved):
    manifest = json.loads((saved / "snapshot.json").read_text())
    for record in manifest["snapshots"].values():
        record["results"] = []
    (saved / "snapshot.json").write_text(json.dumps(manifest))
    assert {(each.status, each.kind) for each in replayed(saved)} == {("failed", "wrong_structure")}


@pytest.mark.slow
@pytest.mark.parametrize(("number", "status"), [(1.5, "passed"), (2.5, "failed")])
def test_a_number_in_the_output_is_stored(command, number, status):
    entry = "gradspec.FunctionInfo(lambda x: (x.sin(), 1.5), name='pair', inputs=gradspec.randn(3), dtypes='float32')"
    write("layers.py", f"import gradspec\nentry = {entry}")
    assert command("snapshot", "layers.py", "-o", "saved")[0] == 0
    changed = gradspec.FunctionInfo(lambda x: (x.sin(), number), name="pair", inputs=randn(3), dtypes="float32")
    assert statuses(gradspec.run(changed, checks="snapshot", devices="cpu", against="saved").results) == {status}


def test_a_damaged_file_is_named(saved):
    for path in saved.glob("*.safetensors"):
        path.write_bytes(path.read_bytes()[:-1])
    assert all(each.status == "error" and ".safetensors is damaged" in each.message for each in replayed(saved))


def test_a_sample_that_the_snapshot_lacks_is_named(saved):
    result = replayed(saved, dtypes="float64")[0]
    assert result.status == "error"
    assert "no snapshot of block[default] float64" in result.message


@pytest.mark.parametrize(("content", "phrase"), [("{", "is damaged"), (None, "newer than this gradspec")])
def test_a_manifest_that_cannot_be_read_is_bad_usage(saved, command, content, phrase):
    manifest = saved / "snapshot.json"
    manifest.write_text(content or json.dumps(json.loads(manifest.read_text()) | {"format": 99}))
    status, output = command("run", "layers.py", "--against", "saved")
    assert status == 2
    assert phrase in output


@pytest.mark.slow
def test_snapshots_are_replaced_only_when_asked(saved, command):
    Path("pyproject.toml").unlink()  # So that a worker takes them.
    assert command("snapshot", "layers.py", "-o", "saved")[0] == 2
    assert command("snapshot", "layers.py", "-o", "saved", "--replace")[0] == 0


def test_replacing_keeps_other_files_and_the_snapshots_that_are_not_selected(saved, command):
    write(saved / "model.safetensors", "mine")
    write("changed.py", LAYERS.replace("GELU", "SiLU"))
    assert command("snapshot", "changed.py", "-o", "saved", "--replace", "--dtype", "float32")[0] == 0
    assert (saved / "model.safetensors").read_text() == "mine"
    assert (
        statuses(replayed(saved, nn.SiLU, dtypes="float32"))
        == statuses(replayed(saved, dtypes="bfloat16"))
        == {"passed"}
    )


def test_snapshots_are_replayed_beside_the_checks_that_are_named(saved, command):
    write("changed.py", LAYERS.replace("GELU", "SiLU"))
    words = ["--check", "repr", "--device", "cpu", "--dtype", "float32", "--against", "saved"]
    assert ending(command, "run", "changed.py", *words) == (1, {"passed": 2, "failed": 2})


def test_a_snapshot_of_format_1_still_replays(folder):
    stored = shutil.copytree(ROOT / "tests/stored/snapshot-format-1", folder / "stored")
    assert [each.status for each in replayed(stored)] == ["passed"] * 4
    assert statuses(replayed(stored, nn.SiLU)) == {"failed"}


@pytest.mark.xla
def test_a_snapshot_of_the_cpu_replays_on_a_device(command):
    write("layers.py", LAYERS.replace("nn.BatchNorm1d(4), ", ""))
    assert command("snapshot", "layers.py", "-o", "saved", "--dtype", "float32")[0] == 0
    words = ["--check", "snapshot", "--against", "saved", "--device", "xla", "--dtype", "float32"]
    assert ending(command, "run", "layers.py", *words) == (0, {"passed": 2})


def test_a_stored_snapshot_names_the_first_layer_that_differs(saved):
    assert replayed(saved, nn.SiLU)[0].place.submodule == "3"


def test_a_stored_snapshot_sees_other_initial_weights(saved):
    def block():
        layers = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.3), nn.GELU())
        nn.init.normal_(layers[0].weight, std=0.02)
        return layers

    entry = ModuleInfo(block, inputs=randn(5, 3), train_and_eval_differ=True, dtypes="float32")
    result = gradspec.run(entry, checks="snapshot", devices="cpu", against=saved).results[0]
    assert result.message.startswith("the initial values of '0.weight' differ")
