import doctest
import inspect
import re
import unittest

import pytest
import torch
from torch import nn

import gradspec
from gradspec._backends import registry

EXPORTS = {name: getattr(gradspec, name) for name in gradspec.__all__}
# Nobody calls their constructors.
MADE_BY_GRADSPEC = ("Observation", "Trial", "Rule", "TestCase", "Status", "ModuleErrorEnum", "TrainEvalMode")


@pytest.mark.parametrize("name", EXPORTS)
def test_the_example_of_an_export_runs(name, folder, own_checks, monkeypatch):
    monkeypatch.setattr(registry, "_DEVICES", dict(registry._DEVICES))
    scope = EXPORTS | {"torch": torch, "nn": nn, "unittest": unittest, "__name__": "example"}
    example = doctest.DocTestParser().get_doctest(EXPORTS[name].__doc__, scope, name, None, 0)
    assert example.examples
    assert doctest.DocTestRunner().run(example).failed == 0


@pytest.mark.parametrize("name", sorted(EXPORTS.keys() - MADE_BY_GRADSPEC))
def test_each_argument_is_described(name):
    export = EXPORTS[name]
    has_arguments = inspect.isfunction(export.__init__ if inspect.isclass(export) else export) or name == "tol"
    parameters = list(inspect.signature(export).parameters) if has_arguments else []
    assert re.findall(r"^    \**(\w+): ", inspect.getdoc(export), re.M) == parameters
