import re
from pathlib import Path

import attrs
import pytest
import torch
from helpers import write
from torch import nn

import gradspec
from gradspec import ModuleInfo, UsageError, randn
from gradspec._run.expectations import read_rules
from gradspec._spec.rules import AllowList

STORED = Path(__file__).parent / "stored" / "expectations-format-1.toml"
PLAIN = """format = 1
[[rule]]
action = "skip"
entry = ["nn_Tanh"]
check = ["forward"]
dtype = ["float32"]
reason = "café"
"""


def statuses(path):
    entries = [ModuleInfo(module_cls, inputs=randn(2)) for module_cls in (nn.Tanh, nn.ReLU)]
    return [result.status for result in gradspec.run(entries, checks="forward", devices="cpu", rules=path).results]


@pytest.mark.parametrize(
    "content",
    [
        PLAIN.encode(),
        PLAIN.encode("utf-8-sig"),
        PLAIN.encode("utf-16"),
        PLAIN.replace("\n", "\r\n").encode(),
        PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
        PLAIN.replace("\n", "\r").encode(),
        PLAIN.upper().encode(),
        PLAIN.replace(" ", "\N{NO-BREAK SPACE}").encode(),
        PLAIN.replace("float32", "fp32").replace("nn_Tanh", "torch.nn.Tanh").encode(),
        PLAIN.replace("float32", "torch.float32").replace("check =", "checks =").encode(),
        re.sub(r'\[(".*")\]', r"\1", PLAIN).encode(),
        PLAIN.replace('["forward"]', '"forward, grad"').replace("[[rule]]", "[rules]").encode(),
    ],
)
def test_the_file_reads_the_same_however_it_is_saved_or_typed(folder, content):
    Path("rules.toml").write_bytes(content)
    assert statuses("rules.toml") == ["skipped", "passed", "passed", "passed"]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"forward"', '"forwrd"', "rules.toml, rule 1: unknown check 'forwrd'; did you mean 'forward'"),
        ("dtype =", "dtyp =", "rules.toml, rule 1: unknown key 'dtyp'"),
        ('"skip"', '"ignore"', "rules.toml, rule 1: unknown action"),
        ('["float32"]', "[]", "rule 1: dtype must be a text or a list"),
        ("reason", 'match = "x"\nreason', "rule 1: match belongs to action 'xfail'"),
        ("reason", "torch = 2.10\nreason", "rule 1: torch must be a text in quotes"),
        ('"café"', '""', "rule 1: it needs a reason"),
        ("format = 1", "format = 2", "rules.toml: it has format 2, newer"),
        ("format = 1", "", "format = 1"),
        ('"skip"', "skip", "rules.toml is not valid TOML"),
    ],
)
def test_a_mistake_gets_the_file_the_rule_and_the_cause(folder, old, new, cause):
    Path("rules.toml").write_bytes(PLAIN.replace(old, new).encode())
    with pytest.raises(UsageError, match=re.escape(cause)):
        statuses("rules.toml")


def test_a_file_in_another_encoding_is_refused_at_its_line(folder):
    Path("rules.toml").write_bytes(PLAIN.encode("latin-1"))
    with pytest.raises(UsageError, match="line 7"):
        statuses("rules.toml")


def test_an_allow_list_skips_the_rest(folder):
    write("rules.toml", 'format = 1\n[[rule]]\naction = "only"\ndevice = "cpu"\nentry = "nn_ReLU"\nreason = "so far"\n')
    assert statuses("rules.toml") == ["skipped", "skipped", "passed", "passed"]


def test_a_stored_file_of_format_1_opens_whole():
    selectors = {"entry": "nn_CTCLoss", "device": "cpu", "dtype": torch.float64, "mode": "train", "sample": "default"}
    narrowing = {"torch": ">=2.9", "match": "is wrong", "raises": AssertionError}
    assert [attrs.evolve(rule, source="") for rule in read_rules(STORED)] == [
        gradspec.xfail("grad", "gradgrad", reason="right only behind a log_softmax", **selectors, **narrowing),
        gradspec.tolerance("forward", atol=0.001, rtol=0.01, reason="an approximation"),
        gradspec.skip("jit", reason="not used"),
        AllowList(device="xla", entry=["nn_Linear", "nn_ReLU"], reason="ported so far"),
    ]
