"""The share of mutants that gradspec catches, beside the usual tools: python detection.py [PART ...]

modules: the first sample of each entry of the database, and the second for ignored options, in float64, against
gradcheck in both modes. A mutant counts if an output or a gradient really differs, and if all three tools pass the
sample without it.
kernels: `twin`, against `allclose` at 1e-2 and `assert_close` at its defaults on the sample's outputs and gradients,
and against `torch.library.opcheck` on the kernel as a custom operator.
shipped: `twin`, `bounds` and `large_offsets`, against `assert_close` on the sample's outputs.
"""

import contextlib
import functools
import itertools
import sys
import warnings
from collections import Counter, defaultdict

import kernel_mutants
import shipped_mutants
import torch
from mutants import mutations_of
from torch.utils._pytree import tree_leaves, tree_map_only

import gradspec
from modules_db import module_db

SMALLEST_DIFFERENCE = 1e-9
OPERATOR_NUMBERS = itertools.count()


def floating(tree):
    return [each for each in tree_leaves(tree) if torch.is_tensor(each) and each.is_floating_point()]


def outputs_and_gradients(outputs, leaves):
    roots = [each for each in outputs if each.requires_grad]
    source = torch.Generator().manual_seed(0)
    cotangents = [torch.randn(each.shape, generator=source).to(each.dtype) for each in roots]
    return [*outputs, *torch.autograd.grad(roots, leaves, cotangents, materialize_grads=True)]


class Subject:
    """One sample with fixed weights, and perhaps a mutation."""

    def __init__(self, entry, sample, mutation=None):
        self.entry = entry
        self.sample = sample
        self.mutation = mutation

    def build(self, *_args, **_kwargs):
        call = self.sample.constructor_input
        with gradspec.freeze_rng_state():
            torch.manual_seed(0)
            module = self.entry.module_cls(*call.args, **call.kwargs).double()
        if self.mutation is not None:
            self.mutation.apply(module)
        return module

    def as_function(self):
        module = self.build()
        call = self.sample.forward_input

        def outputs(*_):  # gradcheck perturbs the tensors in place.
            torch.default_generator.manual_seed(0)
            args, kwargs = tree_map_only(torch.Tensor, torch.clone, (call.args, call.kwargs))
            return tuple(floating(module(*args, **kwargs)))

        outputs()
        tensors = [*floating((call.args, call.kwargs)), *module.parameters()]
        return outputs, [each for each in tensors if each.requires_grad]

    def results(self):
        outputs, leaves = self.as_function()
        return outputs_and_gradients(outputs(), leaves)

    def fails_gradcheck(self, fast_mode):
        return not torch.autograd.gradcheck(*self.as_function(), fast_mode=fast_mode, raise_exception=False)

    def gradspec_statuses(self):
        options = {"dtypes": "float64", "train_and_eval_differ": False}  # Train mode alone, as for gradcheck.
        entry = gradspec.ModuleInfo(self.build, module_inputs_func=lambda *_, **__: [self.sample], **options)
        return [each.status for each in gradspec.run(entry, checks=["forward", "grad"], devices="cpu").results]

    def alarms(self):
        return {
            "gradspec": "failed" in self.gradspec_statuses(),
            "gradcheck": self.fails_gradcheck(fast_mode=False),
            "gradcheck, fast mode": self.fails_gradcheck(fast_mode=True),
        }


def really_differs(mutant, expected):
    with contextlib.suppress(Exception):  # One that raises is no test of a checker.
        pairs = list(zip(mutant.results(), expected, strict=True))
        is_alike_in_form = all(got.shape == wanted.shape for got, wanted in pairs)
        return is_alike_in_form and any(
            (got - wanted).norm() > SMALLEST_DIFFERENCE * max(wanted.norm(), 1) for got, wanted in pairs
        )
    return False


def module_mutants():
    for entry in module_db:
        torch.manual_seed(0)
        for position, sample in enumerate(entry.module_inputs_func(entry, "cpu", torch.float64, True, True)[:2]):
            sound = Subject(entry, sample)
            mutations = [each for each in mutations_of(sound.build()) if not position or "option" in each.kind]
            if not mutations or sound.gradspec_statuses() != ["passed", "passed"] or any(sound.alarms().values()):
                continue
            expected = sound.results()
            for mutation in mutations:
                if really_differs(mutant := Subject(entry, sample, mutation), expected):
                    name = f"{entry.name}[{sample.desc}], {mutation.place}"
                    yield f"{mutation.side}: {mutation.kind}", name, mutant.alarms()


def fails_opcheck(kernel, twin, inputs):
    name = f"mutants::kernel_{next(OPERATOR_NUMBERS)}"
    schema = "(Tensor[] inputs) -> Tensor"
    operator = torch.library.custom_op(name, lambda inputs: kernel(*inputs), mutates_args=(), schema=schema)
    operator.register_fake(lambda inputs: twin(*inputs))
    outcomes = torch.library.opcheck(operator, (inputs,), raise_exception=False)
    return any(outcome != "SUCCESS" for outcome in outcomes.values())


def fails_assert_close(actual, expected):
    try:
        torch.testing.assert_close(actual, expected)
    except AssertionError:
        return True
    return False


def kernel_alarms(kernel, twin, specs, dtype):
    def results(function):
        torch.manual_seed(0)
        inputs = [torch.randn(spec.shape).to(dtype).requires_grad_() for spec in specs]
        return outputs_and_gradients([function(*inputs)], inputs)

    pairs = list(zip(results(kernel), results(twin), strict=True))
    entry = gradspec.FunctionInfo(kernel, name="kernel", inputs=specs, twin=twin, dtypes=dtype, batch_dim=0)
    (result,) = gradspec.run(entry, checks="twin", devices="cpu").results
    assert result.status in ("passed", "failed"), result.message
    return {
        "gradspec": result.status == "failed",
        "allclose at 1e-2": not all(torch.allclose(*pair, rtol=1e-2, atol=1e-2) for pair in pairs),
        "assert_close": fails_assert_close(*zip(*pairs, strict=True)),
        "opcheck": fails_opcheck(kernel, twin, [torch.randn(spec.shape).to(dtype) for spec in specs]),
    }


def kernels(are_wrong):
    for name, (twin, specs) in kernel_mutants.TWINS.items():
        for dtype in (torch.float32, torch.float16, torch.bfloat16):
            made = kernel_mutants.wrong_kernels(name, dtype) if are_wrong else kernel_mutants.right_kernels(name)
            for kind, kernel in made:
                yield kind, f"{name} in {dtype}", kernel_alarms(kernel, twin, specs, dtype)


def shipped_alarms(kernel, twin, specs, dtype, **options):
    torch.manual_seed(0)
    inputs = [torch.randn(spec.shape).to(dtype) for spec in specs]
    entry = gradspec.FunctionInfo(kernel, name="kernel", inputs=specs, twin=twin, dtypes=dtype, **options)
    results = gradspec.run(entry, checks=["twin", "bounds", "large_offsets"], devices="cpu").results
    assert all(each.status in ("passed", "failed") for each in results), [each.message for each in results]
    return {
        "gradspec": any(each.status == "failed" for each in results),
        "assert_close": fails_assert_close(kernel(*inputs), twin(*inputs)),
    }


def shipped(are_wrong):
    kinds = shipped_mutants.KINDS.items()
    dtypes = torch.float32, torch.bfloat16
    for name, dtype, (kind, (make, has_backward)) in itertools.product(kernel_mutants.TWINS, dtypes, kinds):
        plain, specs = kernel_mutants.TWINS[name]
        _, right = next(kernel_mutants.right_kernels(name))
        twin = shipped_mutants.twin_for(make, plain)
        alarms = shipped_alarms(make(right, are_wrong), twin, specs, dtype, differentiable=has_backward)
        yield kind, f"{name} in {dtype}", alarms


def show(title, cases, should_alarm=True):
    """A table of the alarms by kind, and each case that gradspec gets wrong."""
    counts = defaultdict(Counter)
    mistakes = []
    for kind, name, alarms in cases:
        for row in (kind, "~ all"):
            counts[row].update({"cases": 1, **alarms})
        if alarms["gradspec"] != should_alarm:
            mistakes.append(f"  {kind}: {name}")
    print(f"{title} | {' | '.join(counts['~ all'])}")
    for row, (total, *alarms) in sorted((row, list(found.values())) for row, found in counts.items()):
        print(" | ".join([row.removeprefix("~ "), str(total), *(f"{count / total:.1%}" for count in alarms)]))
    print(f"gradspec {'misses' if should_alarm else 'blames'} {len(mistakes)}", *mistakes, "", sep="\n", flush=True)


PARTS = {
    "modules": [functools.partial(show, "mutants of modules", module_mutants())],
    "kernels": [
        functools.partial(show, "wrong kernels", kernels(are_wrong=True)),
        functools.partial(show, "right kernels", kernels(are_wrong=False), should_alarm=False),
    ],
    "shipped": [
        functools.partial(show, "wrong kernels as they ship", shipped(are_wrong=True)),
        functools.partial(show, "right kernels as they ship", shipped(are_wrong=False), should_alarm=False),
    ],
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    for part in sys.argv[1:] or PARTS:
        for measure in PARTS[part]:
            measure()
