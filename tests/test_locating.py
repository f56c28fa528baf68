"""The search for the submodule in which a failure starts."""

import importlib

from helpers import (
    WRONG_X_GRADIENT,
    Apply,
    doubling,
    fails,
    write,
)
from torch import nn


def test_a_folder_named_torch_is_still_the_users(folder, monkeypatch):
    (folder / "torch").mkdir()
    write("torch/frozen_layers.py", "def scale(x, w):\n    return x * w if w.requires_grad else (x * w).detach()")
    monkeypatch.syspath_prepend(folder / "torch")
    fails(Apply, "grad", init=(importlib.import_module("frozen_layers").scale, 5), **WRONG_X_GRADIENT)


def test_the_search_for_the_submodule_says_when_its_tries_ran_out(monkeypatch):
    def deep():
        return nn.Sequential(*(nn.Softsign() for _ in range(60)), Apply(doubling))

    fails(deep, "grad", submodule="60")
    monkeypatch.setattr("gradspec._run.judging._MOST_SUBMODULES", 5)
    fails(deep, "grad", "5 tries", submodule="")
