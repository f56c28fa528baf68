"""The endings of the scripts. Each uses `build()`, `calls()` and `tensors()`, and raises while the fault shows."""

from __future__ import annotations

START_XLA = "torch_xla.device()  # Autograd must know of the device before its first backward."

TENSORS = """
def tensors(tree):
    return [each for each in tree_leaves(tree) if torch.is_tensor(each)]
"""

_AS_FUNCTION = """
module = build()
args, kwargs = calls()[0]
inputs = [each for each in tensors((args, kwargs)) if each.requires_grad]
weights = {{name: each for name, each in module.named_parameters() if each.requires_grad}}


def function(*values):
    torch.manual_seed(0)
    given = dict(zip(map(id, inputs), values))
    call = tree_map_only(torch.Tensor, lambda each: given.get(id(each), each).clone(), (args, kwargs))
    state = {{name: each.clone() for name, each in module.named_buffers()}} | dict(zip(weights, values[len(inputs) :]))
    outputs = tensors(torch.func.functional_call(module, state, *call))
    return tuple(each for each in outputs if each.is_floating_point() or each.is_complex())


point = (*inputs, *weights.values())
"""

GRADCHECK = _AS_FUNCTION + "torch.autograd.{function}(function, point, {options})\n"

GRADCHECK_ONE_AT_A_TIME = (
    _AS_FUNCTION
    + """for chosen in point:
    alone = [each.detach().requires_grad_(each is chosen) for each in point]
    torch.autograd.{function}(function, alone, {options})
"""
)

VMAP = (
    _AS_FUNCTION
    + """batch = [torch.stack([each, each * 1.1, each * 0.7]).detach() for each in point]
looped = [torch.stack(each) for each in zip(*(function(*row) for row in zip(*batch)))]
torch.testing.assert_close(list(torch.vmap(function, randomness="same")(*batch)), looped, {tolerances})
"""
)

FORWARD_MODE_TWICE = (
    _AS_FUNCTION
    + """

def along_a_line(step):
    outputs = function(*(each.detach() + step * each.detach().cos() for each in point))
    return sum(each.sin().sum() for each in outputs)


step = torch.zeros((), dtype=torch.float64)
forward, reverse = (jacobian(jacobian(along_a_line))(step) for jacobian in (torch.func.jacfwd, torch.func.jacrev))
torch.testing.assert_close(forward, reverse, {tolerances})
"""
)

_OBSERVE_OUTPUTS = """
@torch.no_grad()
def observe(run, module, call, device="cpu"):
    for parameter in module.parameters():
        parameter.requires_grad = False
    args, kwargs = tree_map_only(torch.Tensor, lambda x: x.detach().to(device, copy=True), call)
    torch.manual_seed(0)
    return [each.detach().cpu() for each in tensors(run(*args, **kwargs))]
"""

_OBSERVE_GRADIENTS = """
def gradients(results, leaves):
    roots = [each for each in results if each.requires_grad]
    cotangents = [torch.arange(each.numel()).cos().view(each.shape).to(each) for each in roots]
    return roots and torch.autograd.grad(roots, leaves, cotangents, {keeping_graph}materialize_grads=True)


def observe(run, module, call, device="cpu"):
    call = tree_map_only(torch.Tensor, lambda x: x.detach().to(device).requires_grad_(x.requires_grad), call)
    leaves = [each for each in (*tensors(call), *module.parameters()) if each.requires_grad]
    args, kwargs = tree_map_only(torch.Tensor, torch.clone, call)
    torch.manual_seed(0)
    found = {{"outputs": tensors(run(*args, **kwargs)), "buffers": list(module.buffers())}}
    found["gradients"] = gradients(found["outputs"], leaves){second_order}
    return tree_map_only(torch.Tensor, lambda each: each.detach().cpu(), found)
"""

#: The source of `observe`, for each highest order of derivative.
OBSERVE = (
    _OBSERVE_OUTPUTS,
    _OBSERVE_GRADIENTS.format(keeping_graph="", second_order=""),
    _OBSERVE_GRADIENTS.format(
        keeping_graph="create_graph=True, ",
        second_order='\n    found["second order"] = gradients(found["gradients"], leaves)',
    ),
)

SIDE_BY_SIDE = """{observe}

eager, module = build(), build()
args, kwargs = calls()[0]
{conversion}
for call in calls():
    expected = observe(eager, eager, call)
    actual = observe(run, module, call{device})
    torch.testing.assert_close(actual, expected, equal_nan=True, {tolerances})
"""

RECOMPILATION = """{observe}

module = build(){move}
{conversion}
counts = []
for call in calls():
    observe(run, module, call{device})
    counts.append({count})
assert counts[-1] == counts[{warm_up} - 1], f"graphs compiled up to each call: {{counts}}"
"""

BOUNDED_SHAPES = """
eager, module = build(), build().to("xla")
call = calls()[0]
counts = []
for count in (3, 5, 2, 6):
    results = []
    for run, device in ((module, "xla"), (eager, "cpu")):
        rows = (torch.arange({bound}) < count).float().to(device).nonzero().squeeze(1)

        def pick(tensor):
            is_batch = tensor.shape[{axis} :][:1] == ({bound},)
            return tensor.to(device).index_select({axis}, rows) if is_batch else tensor.to(device)

        args, kwargs = tree_map_only(torch.Tensor, pick, call)
        with torch._C._EnablePythonDispatcher():
            results.append(tensors(run(*args, **kwargs)))
    torch_xla.sync()
    counts.append({count})
    torch.testing.assert_close([each.cpu() for each in results[0]], results[1], {tolerances})
assert counts[-1] == counts[1], f"graphs compiled up to each call: {{counts}}"
"""

XLA_COMPILATIONS = 'torch_xla.debug.metrics.counter_value("UncachedCompile")'
DYNAMO_COMPILATIONS = 'torch._dynamo.utils.counters["stats"]["unique_graphs"]'

DYNAMIC_SHAPES = """, dynamic_shapes=tree_map_only(
    torch.Tensor, lambda each: [torch.export.Dim.AUTO] * each.ndim, (*args, *kwargs.values())
)"""
_EXPORTED = "torch.export.export(module, args, kwargs{shapes})"
#: How each check makes `run` from `module`, `args` and `kwargs`.
CONVERSIONS = {
    "jit_script": "run = module = torch.jit.script(module)",
    "jit_trace": "run = module = torch.jit.trace(module, (*args, *kwargs.values()), check_trace=False, strict=False)",
    "compile": 'run = torch.compile(module, backend="aot_eager")',
    "dynamic_shapes": 'run = torch.compile(module, backend="aot_eager")',
    "inductor": "run = torch.compile(module, options={{'fallback_random': True}})",
    "aot_autograd": "from functorch.compile import aot_module, nop\n\nrun = aot_module(module, nop)",
    "export": f"run = module = {_EXPORTED}.module()",
    "onnx": f"""session = torch.onnx.export({_EXPORTED}, dynamo=True, verbose=False)
run = lambda *args, **kwargs: session(*(each.detach() for each in tensors((args, kwargs))))""",
    "aot_inductor": f"""import torch._inductor

run = torch._inductor.aoti_load_package(torch._inductor.aoti_compile_and_package({_EXPORTED}))""",
}
CONVERSIONS["jit_autodiff"] = f"torch._C._debug_set_autodiff_subgraph_inlining(False)\n{CONVERSIONS['jit_script']}"
TRACE_WITH_KEYWORDS = """import inspect

named = inspect.signature(module.forward).bind(*args, **kwargs).arguments
run = module = torch.jit.trace(module, example_kwarg_inputs=dict(named), check_trace=False, strict=False)"""
