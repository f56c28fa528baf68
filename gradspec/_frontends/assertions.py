"""The base class of generated tests, with assertions on tensors and on TorchScript graphs."""

from __future__ import annotations

import unittest
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gradspec._backends import torchscript
from gradspec._backends.registry import running_on
from gradspec._backends.torchscript import misplaced_nodes
from gradspec._core import trees
from gradspec._core.calls import as_call
from gradspec._core.differences import differences
from gradspec._core.errors import within
from gradspec._core.function_module import FunctionModule
from gradspec._core.tolerances import Tolerance, same_algorithm
from gradspec._frontends.functions import function_trial
from gradspec._spec.declarations import Autodiff

__unittest = True  # Keeps these frames out of tracebacks.
_CALLS_UNTIL_OPTIMISED = 3


def _is_numeric(value: Any) -> bool:
    return any(isinstance(leaf.value, (Tensor, np.ndarray)) for leaf in trees.leaves(value))


class TestCase(unittest.TestCase):
    """In a class that `instantiate_device_type_tests` made, `device_type` is the device's name."""

    device_type = "cpu"
    _tolerance: Tolerance | None = None

    def assertEqual(
        self,
        first: Any,
        second: Any,
        msg: Any = None,
        *,
        atol: float | None = None,
        rtol: float | None = None,
        exact_dtype: bool = True,
    ) -> None:
        """Tensors and arrays, however nested, must agree in structure, shape and dtype, and up to rounding in value."""
        __tracebackhide__ = True
        asked = None if atol is None and rtol is None else Tolerance(atol or 0.0, rtol or 0.0)
        if asked is None and not _is_numeric(first) and not _is_numeric(second):
            return super().assertEqual(first, second, msg)

        def allowance(expected: Tensor) -> Tolerance:
            return (asked or same_algorithm(expected)).widened(self._tolerance)

        if lines := [
            each.text for each in differences(first, second, "value", allowance, ("first", "second"), exact_dtype)
        ]:
            self.fail("\n".join([*lines[:4], *([str(msg)] if msg else [])]))

    def assertNotEqual(self, first: Any, second: Any, msg: Any = None, **bounds: Any) -> None:
        __tracebackhide__ = True
        try:
            self.assertEqual(first, second, **bounds)
        except self.failureException:
            return
        self.fail(msg or "the two values are equal")

    def _require_torchscript(self) -> None:
        if not torchscript.is_available():
            self.skipTest(f"torch {torch.__version__} has no TorchScript")

    def autodiff_graph(self, scripted: Any, /, *args: Any, **kwargs: Any) -> Any:
        """The optimised graph of a newly scripted or traced callable, with its subgraphs and fusion groups kept."""
        self._require_torchscript()
        with torchscript.keeping_subgraphs():
            for _ in range(_CALLS_UNTIL_OPTIMISED):
                scripted(*args, **kwargs)
            return torchscript.optimised_graph(scripted, args, kwargs)

    def assertAutodiffNode(
        self,
        graph: Any,
        should_autodiff_node: bool,
        nonfusible_nodes: Iterable[str] = (),
        fusible_nodes: Iterable[str] = (),
    ) -> None:
        """Holds a graph from `autodiff_graph` to what `Autodiff` would declare."""
        __tracebackhide__ = True
        declared = Autodiff(should_autodiff_node, nonfusible_nodes, fusible_nodes)
        if lines := misplaced_nodes(torchscript.placement(graph), declared):
            self.fail("\n".join(["the optimised graph is not as expected", *lines]))

    def getExportImportCopy(self, scripted: Any, also_test_file: bool = True) -> Any:
        """The scripted or traced callable, saved and loaded through a buffer and then a file."""
        self._require_torchscript()
        loaded = torchscript.through_buffer(scripted)
        return torchscript.through_file(loaded) if also_test_file else loaded

    def assertExportImport(self, scripted: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None) -> None:
        """The saved and loaded copy gives the same outputs and gradients of the inputs."""
        self.check_against_reference(self.getExportImportCopy(scripted), scripted, args, kwargs)

    def check_against_reference(
        self,
        func: Callable[..., Any],
        reference_func: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any] | None = None,
        *,
        no_grad: bool = False,
        no_gradgrad: bool = False,
    ) -> None:
        """Both give the same outputs, and the same gradients of the inputs to second order, on repeated calls."""
        __tracebackhide__ = True
        actual, expected = FunctionModule(func), FunctionModule(reference_func)
        trial = function_trial(expected, as_call(args, kwargs), bounds=self._tolerance)
        orders = [0, 0, 0] if no_grad else [0, 1, 1, 1] if no_gradgrad else [0, 1, 1, 1, 2]
        with running_on(trial.device, trial.conditions.replica):
            module: nn.Module = trial.build()
            for number, order in enumerate(orders, start=1):
                with within(f"on call {number}"):
                    wanted = trial.observe(module, order=order)
                    trial.compare(trial.observe(actual, order=order), wanted, ("func", "reference"))
