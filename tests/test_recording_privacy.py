"""A recording writes no secret and no data, and misses nothing of what the program did."""

import runpy
import sys

import numpy as np
import pytest
import torch
from helpers import cli, write

import gradspec
from gradspec._authoring.anonymous import AnonymousWriter
from gradspec._authoring.credentials import is_credential
from gradspec._authoring.portable import evaluated
from gradspec._authoring.source import Writer, text
from gradspec._spec.tensor_specs import TensorSpec

# All secrets in this file are made up.
LIBRARY = """
import dataclasses
import torch
from torch import nn

@dataclasses.dataclass
class Config:
    width: int
    owner: str
    learning_rate: float = 0.1

def activation(args):
    return getattr(nn, args.activation)()

class Net(nn.Module):
    def __init__(self, args, config, classes):
        super().__init__()
        self.run_name, self.approximate = args.run_name, args.approximate
        self.fused = getattr(args, "fused", False)
        self.embed = nn.Embedding(args.vocabulary, config.width)
        self.act, self.head = activation(args), nn.Linear(config.width, len(set(classes)))

    def forward(self, ids, batch):
        hidden = nn.functional.gelu(self.act(self.embed(ids)), approximate=self.approximate)
        return nn.functional.cross_entropy(self.head(hidden.mean(1)), batch["answers"])

class Shift(nn.Module):
    def __init__(self, mean):
        super().__init__()
        self.register_buffer("mean", mean)

    def forward(self, x):
        return x - self.mean

class Around(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x).sin()

class Broken(nn.Module):
    def __init__(self, args):
        super().__init__()
        assert WORKS, args.run_name

    def forward(self, x):
        return x

WORKS = False

class Block(nn.Module):
    fused = False

    def __init__(self):
        super().__init__()
        self.calls, self.head = 0, nn.Linear(4, 4)

    def forward(self, x):
        self.calls += 1
        return self.head(x * (x.detach() if self.fused else x))

class Scale(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def forward(self, x):
        return x * self.factor

class Forked(Scale): ...
class Spawned(Scale): ...

class Data(torch.utils.data.Dataset):
    def __init__(self, transform):
        self.transform = transform

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return self.transform(torch.randn(3))
"""
SCRIPT = """
import argparse, multiprocessing, signal, time
import private_layers
from private_layers import *

if __name__ == "__main__":
    args = argparse.Namespace(
        vocabulary=9000, activation="Softsign", approximate="tanh", fused=True, epochs=4711,
        run_name="project-nightjar", database={"login": "hunter2"}, hf_token="hf_madeUpForThisTest",
    )
    batch = {"answers": torch.tensor([1, 0]), "notes": ["patient Doe is ill", "Roe"], "file": "scan_0042"}
    ids = torch.tensor([[7592, 2088, 1012], [8001, 1000, 3071]])
    Net(args, Config(4, "someone@home", 0.0317), ["melanoma", "nevus"])(ids, batch)
    Around(Shift(torch.tensor([0.4851, 0.4567, 0.4063])))(torch.randn(2, 3))
    private_layers.WORKS = True
    Broken(args)(torch.randn(3))

    block = Block()
    block(torch.randn(2, 4))
    block.fused, block.note, block.head = True, "project-nightjar", nn.Linear(4, 2)
    block(torch.randn(2, 4))

    for method, transform in (("fork", Forked(3)), ("spawn", Spawned(5))):
        list(torch.utils.data.DataLoader(Data(transform), num_workers=1, multiprocessing_context=method))
    child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(100,))
    child.start()
    child.terminate()
    child.join()
    print(child.exitcode, signal.getsignal(signal.SIGTERM) is signal.SIG_DFL)
"""
PRIVATE = [
    "nightjar",
    "hunter2",
    "madeUp",
    "4711",
    "0.0317",
    "someone",
    "melanoma",
    "Doe",
    "Roe",
    "scan_0042",
    "7592",
    "2088",
    "0.4567",
]


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    folder = tmp_path_factory.mktemp("privacy")
    write(folder / "private_layers.py", LIBRARY)
    write(folder / "train.py", SCRIPT)
    done = cli("record", "-o", "entries.py", "--", "train.py", cwd=folder)
    assert done.returncode == 0, done.stderr
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", [str(folder), *sys.path])
        entries = {entry.name: entry for entry in runpy.run_path(str(folder / "entries.py"))["entries"]}
        yield done, (folder / "entries.py").read_text(), entries


def first_sample(entry):
    return entry.module_inputs_func(entry, "cpu", torch.float32, True, True)[0]


@pytest.mark.slow
def test_nothing_private_is_written_even_for_a_class_that_is_left_out(recording):
    done, source, _ = recording
    assert "Broken is left out" in source
    assert [word for word in PRIVATE if word in source + done.stderr] == []


@pytest.mark.slow
def test_what_the_module_needs_is_written(recording):
    sample = first_sample(recording[2]["Net"])
    args, config, classes = sample.constructor_input.args
    assert (args.vocabulary, args.activation, args.approximate, args.fused) == (9000, "Softsign", "tanh", True)
    assert (config.width, len(set(classes))) == (4, 2)
    ids = sample.forward_input.args[0]
    assert ids.dim() == 2 and ids.min() >= 1000 and ids.max() <= 8001


@pytest.mark.slow
def test_an_attribute_that_the_program_set_is_reproduced_and_a_new_layer_is_reported(recording):
    done, source, entries = recording
    results = gradspec.run(list(entries.values()), checks="grad", devices="cpu").results
    assert {result.entry for result in results if result.status == "failed"} == {"Block_with_fused"}
    assert '{"fused": True}' in source and "the program changed head." in done.stderr


@pytest.mark.slow
def test_classes_that_only_child_processes_call_get_entries(recording):
    arguments = [first_sample(recording[2][name]).constructor_input.args for name in ("Forked", "Spawned")]
    assert arguments == [(3,), (5,)]


@pytest.mark.slow
def test_sigterm_keeps_its_meaning(recording):
    assert recording[0].stdout.split() == ["-15", "True"]


@pytest.mark.parametrize(
    "value",
    [
        {"password": "hunter2"},
        {"pin": {"db_passwd": 271828}},
        {"apiKey": "hunter2"},
        {"auth": ("me", "hunter2")},
        [("Authorization", "hunter2")],
        ["--access-token", "hunter2hunter2"],
        "postgresql://me:hunter2@localhost/data",
        "https://example.com/weights?sig=hunter2",
        "host=localhost password=hunter2",
        b"sk-hunter2hunter2hunter2",
        {"ghp_hunter2hunter2hunter2": 1},
        "from the environment: hunter2hunter",
    ],
)
def test_no_writer_writes_a_credential(value, monkeypatch):
    monkeypatch.setenv("SERVICE_TOKEN", "hunter2hunter")
    source = text(Writer().value(value))
    assert "hunter2" not in source and "271828" not in source


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("token", "cls"),
        ("eos_token", "<|endoftext|>"),
        ("token_mixer", "attention"),
        ("desc", "class_token=True, token='learned', key=None, reg_token=16, two_pass=False"),
        ("tokenizer", "word"),
        ("bypass", "identity"),
        ("model", "hf_hub:timm/vit_base_patch16_224.augreg2_in21k_ft_in1k"),
        ("pattern", "b c h w -> b (h w) c"),
    ],
)
def test_the_texts_of_models_are_no_credentials(name, value):
    assert not is_credential(value, [name])


def written(name, value):
    source, left_out = AnonymousWriter().forward_input(lambda **_: None, gradspec.FunctionInput(**{name: value}))
    assert not left_out
    return evaluated(source).kwargs[name]


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("x", torch.tensor([[17, 230, 99]], dtype=torch.uint8)),
        ("x", torch.tensor([101, 2023, 102], dtype=torch.int32)),
        ("x", torch.tensor([3.25, 9.5, 7.125])),
        ("target", torch.tensor([0.0, 0.0, 1.0, 1.0])),
        ("labels", torch.tensor([0, 1, 2])),
        ("mask", torch.tensor([[0, 1, 0, 1], [1, 1, 0, 1]]).bool()),
    ],
)
def test_a_tensor_of_data_becomes_a_spec_of_its_shape_and_range(name, data):
    spec = written(name, data)
    drawn = spec.make("cpu", torch.float32, True)
    assert isinstance(spec, TensorSpec) and (drawn.shape, drawn.dtype) == (data.shape, data.dtype)
    assert data.dtype == torch.bool or (data.min() <= drawn.min() and drawn.max() <= data.max())


@pytest.mark.parametrize("data", [[101, 7592, 2088, 102], [[0.5, 9.25], [3.125, 1.5]], np.array([[9, 200], [31, 77]])])
def test_lists_and_arrays_of_data_are_invented_in_their_shape_and_range(data):
    invented, real = np.array(written("x", data)), np.array(data)
    assert (invented.shape, invented.dtype) == (real.shape, real.dtype) and (invented != real).any()
    assert real.min() <= invented.min() and invented.max() <= real.max()


def test_a_plain_object_of_settings_may_hold_a_dictionary():
    class Settings:
        width = 4

    settings = Settings()
    settings.logger = {"project": "demo", "api_key": "hunter2"}
    copy = evaluated(AnonymousWriter().value(settings))
    assert (copy.width, copy.logger) == (4, {"project": "demo", "api_key": "redacted"})


def test_a_constructor_keeps_its_sizes_but_not_its_token_ids():
    for sizes in ([64, 128, 1000, 128], [[6, 24, 2, 2], [1, 16, 1, 1]] * 9):
        assert evaluated(AnonymousWriter().value(sizes)) == sizes
    ids = evaluated(AnonymousWriter().value([101, 7591, 2087, 102]))
    assert len(ids) == 4 and 2087 not in ids


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("attention_mask", torch.tensor([[1, 1, 0], [1, 1, 1]])),
        ("mask", torch.ones(4, 4).tril().triu(-1).bool()),
        ("bias", torch.full((3, 3), -torch.inf).triu(1)),
        ("target_lengths", torch.tensor([5, 2, 3])),
        ("index", torch.tensor([0, 0, 1, 2])),
    ],
)
def test_a_tensor_that_describes_a_layout_stays(name, layout):
    assert torch.equal(written(name, layout), layout)
