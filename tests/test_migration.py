import unittest

import pytest
import torch
from helpers import assert_facts, custom, python, write
from torch import nn

import gradspec
from gradspec import UsageError, gradcheck, gradgradcheck

ONES = torch.ones(2)


def leaf(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def square(jvp_factor=2, backward_factor=2, materializes=True):
    class Square(torch.autograd.Function):
        generate_vmap_rule = True

        @staticmethod
        def forward(x):
            return x * x

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.set_materialize_grads(materializes)
            ctx.save_for_backward(*inputs)
            ctx.save_for_forward(*inputs)

        @staticmethod
        def backward(ctx, cotangent):
            return backward_factor * cotangent * ctx.saved_tensors[0]

        @staticmethod
        def jvp(ctx, tangent):
            return jvp_factor * tangent * ctx.saved_tensors[0]

    return Square.apply


def loops_over_elements(cotangent, x):
    return torch.tensor([each.item() for each in cotangent], dtype=x.dtype) * x.cos()


@pytest.mark.parametrize(
    ("function", "options", "holds"),
    [
        (square(jvp_factor=3), {}, True),
        (square(jvp_factor=3), {"check_forward_ad": True}, False),
        (square(), {"check_forward_ad": True, "check_batched_forward_grad": True}, True),
        (square(backward_factor=3), {"check_forward_ad": True}, False),
        (square(backward_factor=3), {"check_forward_ad": True, "check_backward_ad": False}, True),
        (custom(torch.sin, lambda g, x: g * x.cos()), {"check_forward_ad": True}, False),
        (square(materializes=False), {}, False),
        (square(materializes=False), {"check_undefined_grad": False}, True),
        (custom(torch.sin, loops_over_elements), {"fast_mode": True, "check_grad_dtypes": True}, True),
        (custom(torch.sin, loops_over_elements), {"check_batched_grad": True}, False),
        (torch.sin, {"check_batched_grad": True}, True),
    ],
)
def test_the_keywords_of_gradcheck_end_as_they_do_in_torch(function, options, holds):
    assert gradcheck(function, (leaf(3),), raise_exception=False, **options) is holds
    try:
        in_torch = torch.autograd.gradcheck(function, (leaf(3),), **options)
    except (RuntimeError, TypeError):
        in_torch = False
    assert in_torch is holds


@pytest.mark.parametrize(("jvp_factor", "holds"), [(2, True), (3, False)])
def test_forward_over_reverse(jvp_factor, holds):
    def function(x):
        return square(jvp_factor)(x).sin()

    assert gradgradcheck(function, (leaf(3),), check_batched_grad=True)
    assert gradgradcheck(function, (leaf(3),), check_fwd_over_rev=True, raise_exception=False) is holds


def test_unmasked_semantics_vary_the_zeros_of_a_sparse_input_too():
    x = torch.tensor([[1.0, 0.0], [0.0, 2.0]], dtype=torch.float64).to_sparse().requires_grad_()
    assert gradcheck(lambda x: x.to_dense(masked_grad=False).sin(), (x,), masked=False)
    assert gradcheck(lambda x: x.to_dense(masked_grad=True).sin(), (x,), masked=True)


def test_a_failure_is_what_either_library_would_raise():
    for kind in (AssertionError, RuntimeError, torch.autograd.gradcheck.__globals__["GradcheckError"]):
        with pytest.raises(kind) as raised:
            gradcheck(square(backward_factor=3), (leaf(3),))
        assert_facts(raised.value, kind="wrong_gradient")


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("check", [gradcheck, gradgradcheck])
def test_parameters_are_passed_while_the_function_closes_over_the_module(check, dtype):
    layer = nn.Linear(3, 2).to(dtype)
    before = [each.clone() for each in layer.parameters()]
    inputs = (leaf(4, 3).detach().to(dtype).requires_grad_(), *layer.parameters())
    assert check(lambda x, *_: layer(x).tanh(), inputs)
    assert not check(lambda x, *_: (x @ layer.weight.T + layer.bias.detach()).tanh(), inputs, raise_exception=False)
    assert all(map(torch.equal, layer.parameters(), before))
    assert all(each.dtype == dtype and each.requires_grad and each.grad is None for each in layer.parameters())


def test_a_numerical_jacobian_has_a_target():
    x, weight = leaf(2), torch.tensor([2.0, 3.0], dtype=torch.float64)
    ((block,),) = gradspec.numerical_jacobian(lambda x: weight * x, (x,), target=weight, eps=1e-4)
    torch.testing.assert_close(block, x.detach().diag())
    assert not weight.requires_grad


@pytest.mark.parametrize(
    ("first", "second", "options"),
    [
        (0.1 + 0.2, 0.3, {}),
        (ONES.shape, [2], {}),
        (ONES, [1, 1], {}),
        (ONES[:1], 1, {}),
        ({"a": (1.0, "text", None)}, {"a": [1.0 + 1e-9, "text", None]}, {}),
        (1e-8 * ONES, 0 * ONES, {}),
        (ONES, ONES.double(), {"exact_dtype": False}),
        (ONES * torch.nan, ONES * torch.nan, {}),
        (ONES, ONES.to_sparse(), {}),
    ],
)
def test_what_assert_equal_accepts(first, second, options):
    gradspec.TestCase().assertEqual(first, second, **options)


@pytest.mark.parametrize(
    ("first", "second", "options"),
    [
        (torch.tensor([1e3, 1e-3]), torch.tensor([1e3, 5e-3]), {}),
        (ONES.long(), [1, 1.5], {}),
        (ONES, [1, 1, 1], {}),
        ([1, 2], [1], {}),
        (10**9, 10**9 + 1, {}),
        ({"a": 1}, {"b": 1}, {}),
        (object(), object(), {}),
        ("text", "test", {}),
        (ONES, None, {}),
        (ONES * torch.nan, ONES * torch.nan, {"equal_nan": False}),
        (ONES, ONES.to_sparse(), {"exact_layout": True}),
        (torch.eye(2), torch.eye(2).T, {"exact_stride": True}),
        (ONES, ONES.to("meta"), {"exact_device": True}),
    ],
)
def test_what_assert_equal_refuses(first, second, options):
    with pytest.raises(AssertionError):
        gradspec.TestCase().assertEqual(first, second, **options)


def test_precision_widens_assert_equal():
    case = gradspec.TestCase()
    case.assertNotEqual(ONES, ONES + 1e-3)
    case.precision = 1e-2
    case.assertEqual(ONES, ONES + 1e-3)


def outcomes(test, **options):
    scope = {"Own": type("Own", (gradspec.TestCase,), {"test_it": test})}
    gradspec.instantiate_device_type_tests(scope["Own"], scope, **{"only_for": "cpu"} | options)
    return outcomes_of(scope.values())


def outcomes_of(classes):
    found = {}
    for case in (case for cls in classes for case in unittest.defaultTestLoader.loadTestsFromTestCase(cls)):
        case.run(result := unittest.TestResult())
        ends = {
            "failed": result.failures + result.errors,
            "skipped": result.skipped,
            "xfailed": result.expectedFailures,
        }
        found[case._testMethodName] = next((name for name, listed in ends.items() if listed), "passed")
    return found


def test_parametrize_makes_a_test_for_each_combination():
    special = gradspec.subtest((0, 0.5), name="zero", decorators=[unittest.expectedFailure])

    @gradspec.parametrize("size, scale", [(1, 1.5), special])
    @gradspec.parametrize("flag", [True, False], name_fn=lambda flag: "on" if flag else "off")
    @gradspec.dtypes(torch.float32)
    def test(self, device, dtype, size, scale, flag):
        self.assertTrue(size and flag)

    assert outcomes(test) == {
        "test_it_size_1_scale_1_5_on_cpu_float32": "passed",
        "test_it_size_1_scale_1_5_off_cpu_float32": "failed",
        "test_it_zero_on_cpu_float32": "xfailed",
        "test_it_zero_off_cpu_float32": "xfailed",
    }


def test_parametrize_works_without_devices_and_refuses_to_lose_a_test():
    @gradspec.instantiate_parametrized_tests
    class Plain(gradspec.TestCase):
        @gradspec.parametrize("n", [1, 2])
        def test_it(self, n):
            self.assertEqual(n, 1)

    assert outcomes_of([Plain]) == {"test_it_n_1": "passed", "test_it_n_2": "failed"}
    with pytest.raises(UsageError, match="test_it_n_1"):
        outcomes(gradspec.parametrize("n", [1, 1])(lambda self, device, n: None))
    with pytest.raises(UsageError, match=r"\bn\b"):
        gradspec.parametrize("n", [])


def nearly_equal():
    return lambda self, device, dtype: self.assertEqual(ONES, ONES + 1e-3)


def test_dtypes_and_precisions_for_each_device():
    test = gradspec.dtypesIfCUDA(torch.half)(gradspec.dtypesIfCPU(torch.float32, torch.float64)(nearly_equal()))
    test = gradspec.skipMeta(gradspec.precisionOverride({torch.float32: 1e-2})(gradspec.dtypes(torch.bfloat16)(test)))
    assert outcomes(test) == {"test_it_cpu_float32": "passed", "test_it_cpu_float64": "failed"}
    assert outcomes(gradspec.onlyCUDA(lambda self, device: None)) == {"test_it_cpu": "skipped"}


def test_an_absent_device_yields_no_class_and_a_misspelt_one_an_error():
    assert outcomes(lambda self, device: None, only_for=("cuda", "hpu")) == {} or torch.cuda.is_available()
    assert outcomes(lambda self, device: None, except_for="meta", allow_mps=False) == {"test_it_cpu": "passed"}
    with pytest.raises(UsageError, match="'cuda'"):
        outcomes(lambda self, device: None, only_for="cdua")


def test_an_entry_takes_the_options_and_rules_of_pytorchs():
    skip_half = gradspec.DecorateInfo(unittest.skip("slow"), device_type="hpu", dtypes=[torch.float16])
    options = {"skips": [skip_half], "gradcheck_fast_mode": True, "dtypesIfHpu": [torch.bfloat16]}
    entry = gradspec.ModuleInfo(nn.LazyLinear, init=2, inputs=gradspec.randn(3), **options)
    assert entry.is_lazy
    assert gradspec.run(entry, checks="grad", devices="cpu").ok


WITH_TORCHS_DECORATORS = """
import torch
from torch.testing._internal import common_device_type as theirs, common_utils
from gradspec import TestCase, UsageError, instantiate_device_type_tests, run_tests

class Own(TestCase):
    @theirs.precisionOverride({torch.float32: 1e-2})
    @theirs.dtypesIfCPU(torch.float32, torch.float64)
    @theirs.dtypes(torch.half)
    def test_near(self, device, dtype):
        self.assertEqual(torch.ones(1), torch.ones(1) + 1e-3)

    @theirs.onlyCUDA
    def test_elsewhere(self, device):
        self.fail()

class Refused(TestCase):
    @common_utils.parametrize("n", [1])
    def test_it(self, device, n=0):
        pass

instantiate_device_type_tests(Own, globals(), only_for="cpu")
try:
    instantiate_device_type_tests(Refused, globals())
except UsageError as error:
    print(error)
del Refused
run_tests()
"""


@pytest.mark.slow
def test_torchs_own_decorators_are_honoured_or_refused(folder):
    done = python(write("test_own.py", WITH_TORCHS_DECORATORS))
    assert "import parametrize and modules from gradspec" in done.stdout
    assert "FAIL: test_near_cpu_float64" in done.stderr
    assert "Ran 3 tests" in done.stderr
    assert "(failures=1, skipped=1)" in done.stderr


WITH_CLASSES_SWAPPED = """
import inspect, gradspec
from torch.testing._internal import common_modules

before, after = inspect.getsource(common_modules).split("module_db: list[ModuleInfo] =")
scope = {"__name__": "swapped"}
exec(before, scope)
for name in "ModuleInfo ModuleInput FunctionInput DecorateInfo ErrorModuleInput ModuleErrorEnum".split():
    scope[name] = getattr(gradspec, name)
exec("module_db =" + after, scope)
report = gradspec.run(scope["module_db"], checks="repr", devices="cpu", dtypes="float32")
print(len({each.entry for each in report.results if each.status != "error"}) - len(common_modules.module_db))
"""


@pytest.mark.slow
def test_all_of_pytorchs_entries_are_accepted_with_the_classes_swapped():
    done = python("-c", WITH_CLASSES_SWAPPED)
    assert done.stdout.split() == ["0"], done.stderr


@pytest.mark.torchscript
def test_the_helpers_for_scripts():
    case = gradspec.TestCase()
    traced = torch.jit.trace(lambda x, y: x.sin(), (leaf(2), leaf(2)))
    inputs = (leaf(2), leaf(2))
    case.assertEqual(case.createFunctionFromGraph(traced.graph)(*inputs), inputs[0].sin())
    case.assertExportImport(traced.graph, inputs)
    case.assertExportImportModule(torch.jit.script(nn.Linear(2, 2).double()), inputs[:1])
    assert case.getExportImportCopy(torch.jit.script(nn.Linear(2, 2)), map_location="meta").weight.is_meta
    case.assertEqual(case.runAndSaveRNG(torch.rand, (3,)), torch.rand(3))
    case.check_against_reference(traced, lambda x, y: x.sin(), inputs)
    with pytest.raises(AssertionError, match="allow_unused"):
        case.check_against_reference(traced, lambda x, y: x.sin(), inputs, allow_unused=False)


@pytest.mark.xla
def test_the_helpers_for_a_lazy_device():
    case = gradspec.TestCase()
    with case.assertCompilations(0):
        x = torch.randn(3, 11).to("xla")
    with case.assertCompilations(1):
        kept = x.sin().cumsum(1)
    with pytest.raises(AssertionError, match=r"\b1\b.*\b0\b"), case.assertCompilations(0):
        kept = kept.cos()
    case.assertTracedGraphsOnDevice(nn.Sequential(nn.Linear(3, 2), nn.Tanh()), (torch.randn(4, 3),))
    with pytest.raises(AssertionError) as raised:
        case.assertTracedGraphsOnDevice(nn.ELU(), (torch.randn(4, 3),))
    assert_facts(raised.value, kind="wrong_gradient")
