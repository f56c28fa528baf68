"""The public API. `gradspec` passes these names on when one is first used."""

from __future__ import annotations

from gradspec._authoring.recording import record
from gradspec._backends.devices import Device
from gradspec._backends.registry import register_device
from gradspec._checks.jit.custom_compilers import register_compiler
from gradspec._checks.registry import register_check
from gradspec._core.calls import FunctionInput
from gradspec._core.dtypes import (
    complex_types,
    floating_and_complex_types,
    floating_and_complex_types_and,
    floating_types,
    floating_types_and,
    floating_types_and_half,
)
from gradspec._core.errors import CheckFailed, Inconclusive, NotApplicable, Unsupported, UsageError
from gradspec._core.rng import freeze_rng_state
from gradspec._engine import Trial
from gradspec._engine.observation import Observation
from gradspec._frontends.api import check_module, run
from gradspec._frontends.assertions import TestCase
from gradspec._frontends.classes import instantiate_device_type_tests, suite
from gradspec._frontends.compat.decorators import (
    dtypesIfCPU,
    dtypesIfCUDA,
    onlyCUDA,
    precisionOverride,
    run_tests,
    skipMeta,
)
from gradspec._frontends.compat.parametrize import instantiate_parametrized_tests, parametrize, subtest
from gradspec._frontends.functions import (
    analytical_jacobian,
    assert_device_parity,
    gradcheck,
    gradgradcheck,
    numerical_jacobian,
)
from gradspec._frontends.own_tests import TrainEvalMode, modules
from gradspec._report.report import Report
from gradspec._report.results import Result, Status
from gradspec._spec.declarations import Autodiff, Backward, CustomGradient
from gradspec._spec.decorators import dtypes, onlyCPU, onlyOn, skipCPUIf, skipCUDAIf, skipXLAIf, tol, toleranceOverride
from gradspec._spec.entry import ModuleInfo
from gradspec._spec.from_torch import from_torch
from gradspec._spec.function_entry import FunctionInfo
from gradspec._spec.laws import Causal, Incremental, Law, Padding
from gradspec._spec.ranges import between, one_of
from gradspec._spec.rules import Rule, skip, tolerance, xfail
from gradspec._spec.samples import ErrorModuleInput, ModuleErrorEnum, ModuleInput, no_batch_dim_reference_fn
from gradspec._spec.tensor_specs import make_tensor, rand, randint, randmask, randn
from gradspec._spec.torch_rules import DecorateInfo, SkipInfo
from gradspec._spec.twin import Twin

__all__ = [
    "Autodiff",
    "Backward",
    "Causal",
    "CheckFailed",
    "CustomGradient",
    "DecorateInfo",
    "Device",
    "ErrorModuleInput",
    "FunctionInfo",
    "FunctionInput",
    "Inconclusive",
    "Incremental",
    "Law",
    "ModuleErrorEnum",
    "ModuleInfo",
    "ModuleInput",
    "NotApplicable",
    "Observation",
    "Padding",
    "Report",
    "Result",
    "Rule",
    "SkipInfo",
    "Status",
    "TestCase",
    "TrainEvalMode",
    "Trial",
    "Twin",
    "Unsupported",
    "UsageError",
    "analytical_jacobian",
    "assert_device_parity",
    "between",
    "check_module",
    "complex_types",
    "dtypes",
    "dtypesIfCPU",
    "dtypesIfCUDA",
    "floating_and_complex_types",
    "floating_and_complex_types_and",
    "floating_types",
    "floating_types_and",
    "floating_types_and_half",
    "freeze_rng_state",
    "from_torch",
    "gradcheck",
    "gradgradcheck",
    "instantiate_device_type_tests",
    "instantiate_parametrized_tests",
    "make_tensor",
    "modules",
    "no_batch_dim_reference_fn",
    "numerical_jacobian",
    "one_of",
    "onlyCPU",
    "onlyCUDA",
    "onlyOn",
    "parametrize",
    "precisionOverride",
    "rand",
    "randint",
    "randmask",
    "randn",
    "record",
    "register_check",
    "register_compiler",
    "register_device",
    "run",
    "run_tests",
    "skip",
    "skipCPUIf",
    "skipCUDAIf",
    "skipMeta",
    "skipXLAIf",
    "subtest",
    "suite",
    "tol",
    "tolerance",
    "toleranceOverride",
    "xfail",
]
