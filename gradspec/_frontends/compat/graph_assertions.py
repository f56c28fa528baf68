"""Assertions on TorchScript's graphs, and on those of a lazy device."""

from __future__ import annotations

import unittest
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from gradspec._backends import dynamo, torchscript
from gradspec._backends.flat_module import Flat
from gradspec._backends.registry import require_device, running_on, split_index
from gradspec._core.calls import as_call
from gradspec._core.errors import UsageError, listed, within
from gradspec._core.function_module import FunctionModule
from gradspec._core.rng import freeze_rng_state
from gradspec._core.tolerances import Tolerance
from gradspec._frontends.function_trials import function_trial
from gradspec._modules.attributes import tensor_places
from gradspec._spec.declarations import Autodiff

__unittest = True  # Keeps these frames out of tracebacks.
_CALLS_UNTIL_OPTIMISED = 3


class GraphAssertions(unittest.TestCase):
    device_type = "cpu"
    _tolerance: Tolerance | None = None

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
        if lines := torchscript.misplaced_nodes(torchscript.placement(graph), declared):
            self.fail("\n".join(["the optimised graph is not as expected", *lines]))

    def createFunctionFromGraph(self, trace: Any) -> Any:
        """A callable that runs a graph, or the graph of a trace."""
        self._require_torchscript()
        return torchscript.function_from(trace)

    def runAndSaveRNG(
        self, func: Callable[..., Any], inputs: Sequence[Any], kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        """Calls `func`, and leaves the random state as it was."""
        with freeze_rng_state():
            return func(*inputs, **(kwargs or {}))

    def getExportImportCopy(self, scripted: Any, also_test_file: bool = True, map_location: Any = None) -> Any:
        """The scripted or traced callable, saved and loaded through a buffer and then a file."""
        self._require_torchscript()
        loaded = torchscript.through_buffer(scripted, map_location)
        return torchscript.through_file(loaded, map_location) if also_test_file else loaded

    def assertExportImport(self, scripted: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None) -> None:
        """The saved and loaded copy of a callable or a graph gives the same outputs and gradients of the inputs."""
        function = scripted if callable(scripted) else self.createFunctionFromGraph(scripted)
        self.check_against_reference(self.getExportImportCopy(function), function, args, kwargs)

    def assertExportImportModule(self, m: Any, inputs: Sequence[Any]) -> None:
        """`assertExportImport`, under PyTorch's name for a module."""
        self.assertExportImport(m, inputs)

    def check_against_reference(
        self,
        func: Callable[..., Any],
        reference_func: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any] | None = None,
        *,
        allow_unused: bool = True,
        check_types: bool = True,
        no_grad: bool = False,
        no_gradgrad: bool = False,
    ) -> None:
        """Both give the same outputs, and the same gradients of the inputs to second order, on repeated calls.

        Without `allow_unused`, every input must get a gradient. With `check_types`, a scripted `func` must return
        what its graph declares.
        """
        __tracebackhide__ = True
        highest_order = 0 if no_grad else 2 - no_gradgrad
        # TorchScript optimises a graph only after a few calls, so the first-order comparison is repeated.
        orders = [0] + [min(highest_order, 1)] * _CALLS_UNTIL_OPTIMISED
        if highest_order == 2:
            orders.append(2)
        trial = function_trial(FunctionModule(reference_func), as_call(args, kwargs), bounds=self._tolerance)
        with running_on(trial.device, trial.case.device_index):
            reference = trial.build()
            for number, order in enumerate(orders, start=1):
                with within(f"on call {number}"):
                    expected = trial.observe(reference, order=order)
                    actual = trial.observe(FunctionModule(func), order=order)
                    trial.compare(actual, expected, ("func", "reference"))
                if not allow_unused and actual.missing:
                    self.fail(f"{listed(sorted(actual.missing))} gets no gradient, and allow_unused is False")
        has_types = check_types and torchscript.is_scripted(func)
        if has_types and (misfit := torchscript.misfit(torchscript.output_type(func), actual.result)):
            self.fail(misfit)

    @contextmanager
    def assertCompilations(self, count: int, device: str = "xla") -> Iterator[None]:
        """The block, with what is pending at its end, makes a lazy device compile exactly `count` graphs."""
        __tracebackhide__ = True
        lazy = require_device(split_index(device)[0])
        lazy.start()
        lazy.sync()
        if (before := lazy.compile_count()) is None:
            raise UsageError(f"{lazy.name} does not count its compilations")
        yield
        lazy.sync()
        if (compiled := (lazy.compile_count() or 0) - before) != count:
            self.fail(f"{lazy.name} compiled {compiled} graphs, not {count}")

    def assertTracedGraphsOnDevice(
        self,
        func: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any] | None = None,
        device: str = "xla",
    ) -> None:
        """Traced into a forward and a backward graph, which run on the device, it gives what it does on the CPU."""
        __tracebackhide__ = True
        trial = function_trial(func, as_call(args, kwargs), device, self._tolerance)
        with running_on(trial.device, trial.case.device_index), dynamo.quiet():
            expected = trial.on_cpu.observe(trial.on_cpu.build())
            module = trial.build()
            flat = Flat(module, trial.call)
            actual = trial.observe(
                module, run=flat.in_place_of(dynamo.separate_graphs(flat, tensor_places(flat), [])), keep_state=True
            )
            trial.compare(actual, expected, (f"traced on {trial.device.name}", "cpu"))
