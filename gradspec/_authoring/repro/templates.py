"""The text of the scripts. An ending uses `build()` and `calls()`, and raises while the bug is there."""

# Autograd's thread for a device still releases Python objects after `backward` has returned. If a busy machine delays
# it until the interpreter shuts down, the process aborts. So the script runs backward on its main thread.
START_XLA = """torch_xla.device()  # Autograd must know of the device before its first backward.
torch.autograd.set_multithreading_enabled(False)  # Its thread for the device can abort the process at exit."""
STAND_IN = """class StandIn(unittest.mock.MagicMock):  # For gradspec, since the module's file holds entries too.
    __attrs_attrs__ = ()  # It may copy them with attrs,


gradspec = sys.modules["gradspec"] = StandIn()
gradspec.ModuleInfo().name = gradspec.FunctionInfo().name = "entry"  # or sort them by name."""
FUNCTION = """class Function(torch.nn.Module):
    def forward(self, *args, **kwargs):
        return {}(*args, **kwargs)"""
MOVE_WEIGHTS = """for parameter in module.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)"""

IN_PLAIN_TORCH = """def build(seed=0):
    torch.manual_seed(seed)
    module = {module}
    return module


def calls():
    torch.manual_seed(0)
    return {calls}


def tensors(tree):
    return [tensor for tensor in tree_leaves(tree) if torch.is_tensor(tensor)]


{ending}"""

WITH_GRADSPEC = """torch.manual_seed(0)
entry = {entry}
for result in {run}.results:
    assert result.ok or result.id != {id!r}, result.message"""

THE_COMMAND = """import runpy
import sys

sys.argv = {}
runpy.run_module("gradspec", run_name="__main__")"""

AS_FUNCTION = """module = build()
args, kwargs = calls()[0]
inputs = [tensor for tensor in tensors((args, kwargs)) if tensor.requires_grad]
weights = {name: tensor for name, tensor in module.named_parameters() if tensor.requires_grad}
point = (*inputs, *weights.values())


def function(*values):
    torch.manual_seed(0)
    given = dict(zip(map(id, inputs), values))
    call = tree_map_only(torch.Tensor, lambda tensor: given.get(id(tensor), tensor).clone(), (args, kwargs))
    state = {name: buffer.clone() for name, buffer in module.named_buffers()}
    state.update(zip(weights, values[len(inputs) :]))
    outputs = tensors(torch.func.functional_call(module, state, *call))
    return tuple(tensor for tensor in outputs if tensor.is_floating_point() or tensor.is_complex())


"""
GRADCHECK = """for chosen in (None, *point):  # All of them, then each alone.
    values = [tensor.detach().requires_grad_(chosen is None or tensor is chosen) for tensor in point]
    torch.autograd.{}(function, values, {})"""
#: What gradcheck does not try.
BEYOND_GRADCHECK = {
    "vmap": """batch = [torch.stack([tensor, tensor * 1.1, tensor * 0.7]).detach() for tensor in point]
looped = [torch.stack(rows) for rows in zip(*(function(*row) for row in zip(*batch)))]
torch.testing.assert_close(list(torch.vmap(function, randomness="same")(*batch)), looped, {tolerances})""",
    "forward_ad": """def along_a_line(step):
    outputs = function(*(tensor.detach() + step * tensor.detach().cos() for tensor in point))
    return sum(tensor.sin().sum() for tensor in outputs)


step = torch.zeros((), dtype=torch.float64)
forward, reverse = (jacobian(jacobian(along_a_line))(step) for jacobian in (torch.func.jacfwd, torch.func.jacrev))
torch.testing.assert_close(forward, reverse, {tolerances})""",
}

#: `change` makes `run`, or alters `module`. `loop` is one of the three below.
SIDE_BY_SIDE = """def observe(run, module, call, device="cpu", order={order}):
    call = tree_map_only(torch.Tensor, lambda x: x.detach().to(device).requires_grad_(x.requires_grad), call)
    leaves = [leaf.requires_grad_(order > 0) for leaf in (*tensors(call), *module.parameters()) if leaf.requires_grad]
    args, kwargs = tree_map_only(torch.Tensor, torch.clone, call)
    torch.manual_seed(0)
    with torch.set_grad_enabled(order > 0):
        results = tensors(run(*args, **kwargs))
    found = {{"outputs": results, "buffers": [tensor.clone() for tensor in module.buffers() if order]}}
    for level in range(1, order + 1):
        roots = [tensor for tensor in results if tensor.requires_grad]
        cotangents = [torch.arange(tensor.numel()).cos().view(tensor.shape).to(tensor) for tensor in roots]
        options = {{"create_graph": level < order, "materialize_grads": True}}
        results = found[f"derivative {{level}}"] = roots and torch.autograd.grad(roots, leaves, cotangents, **options)
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().cpu(), found)


eager, device = build(), "{device}"
run = module = build().to(device)
args, kwargs = calls()[0]
{change}
{loop}"""
SAME_RESULTS = """for call in calls():
    expected = observe(eager, eager, call)
    torch.testing.assert_close(observe(run, module, call, device), expected, equal_nan=True, {tolerances})"""
NO_MORE_GRAPHS = """counts = []
for call in calls():
    observe(run, module, call, device)
    counts.append({count})
assert counts[-1] == counts[{warm_up} - 1], f"graphs compiled up to each call: {{counts}}\""""
BOUNDED_SHAPES = """counts = []
for count in (3, 5, 2, 6):
    results = []
    for run, device in ((module, "xla"), (eager, "cpu")):
        rows = (torch.arange({bound}) < count).float().to(device).nonzero().squeeze(1)
        pick = lambda x: x.index_select({axis}, rows) if x.shape[{axis} :][:1] == ({bound},) else x
        picked, named = tree_map_only(torch.Tensor, lambda x: pick(x.to(device)), (args, kwargs))
        with torch._C._EnablePythonDispatcher():
            results.append(tensors(run(*picked, **named)))
    torch_xla.sync()
    counts.append({count})
    torch.testing.assert_close([tensor.cpu() for tensor in results[0]], results[1], {tolerances})
assert counts[-1] == counts[1], f"graphs compiled up to each call: {{counts}}\""""
XLA_GRAPHS = 'torch_xla.debug.metrics.counter_value("UncachedCompile")'
DYNAMO_GRAPHS = 'torch._dynamo.utils.counters["stats"]["unique_graphs"]'

ANY_SIZES = (
    "shapes = tree_map_only(torch.Tensor, lambda x: [torch.export.Dim.AUTO] * x.ndim, (*args, *kwargs.values()))"
)
_EXPORT = "program = torch.export.export(module, args, kwargs)\n"
_SCRIPT = "run = module = torch.jit.script(module)"
#: The `change` of each compiler's check.
CONVERSIONS = {
    "jit_script": _SCRIPT,
    "jit_autodiff": f"torch._C._debug_set_autodiff_subgraph_inlining(False)\n{_SCRIPT}",
    "jit_trace": "run = module = torch.jit.trace(module, args, check_trace=False, strict=False)",
    "compile": 'run = torch.compile(module, backend="aot_eager")',
    "dynamic_shapes": 'run = torch.compile(module, backend="aot_eager")',
    "inductor": 'run = torch.compile(module, options={"fallback_random": True})',
    "aot_autograd": "run = functorch.compile.aot_module(module, functorch.compile.nop)",
    "export": _EXPORT + "run = module = program.module()",
    "onnx": _EXPORT
    + """session = torch.onnx.export(program, dynamo=True, verbose=False)
kinds = [torch.view_as_complex if tensor.is_complex() else torch.clone for tensor in tensors(build()(*args, **kwargs))]
run = lambda *args, **kwargs: [kind(tensor) for kind, tensor in zip(kinds, session(*tensors((args, kwargs))))]""",
    "aot_inductor": _EXPORT
    + "run = torch._inductor.aoti_load_package(torch._inductor.aoti_compile_and_package(program))",
}
TRACE_WITH_KEYWORDS = """named = inspect.signature(module.forward).bind(*args, **kwargs).arguments
run = module = torch.jit.trace(module, example_kwarg_inputs=dict(named), check_trace=False, strict=False)"""

_LAID_OUT = """lay_out = lambda x: {}


def run(*args, **kwargs):
    args, kwargs = tree_map_only(torch.Tensor, lay_out, (args, kwargs))
    outputs = tensors(module(*args, **kwargs))
    for tensor in filter(lambda tensor: tensor.requires_grad, outputs):
        tensor.register_hook(lambda cotangent: None if cotangent is None else lay_out(cotangent))
    return outputs

"""
_COPIED = """original = module
run = module = {}
for tensor in original.parameters():
    tensor.data.zero_()"""
_CHANNELS_LAST = "x.movedim(1, -1).contiguous().movedim(-1, 1) if x.ndim > 3 else x"
_CALLED_AGAIN = """eager.eval()
observe(module.eval(), module, calls()[0])


def run(*args, **kwargs):
    torch.manual_seed(1)
    return module(*args, **kwargs)

"""
#: The `change` for other checks, by how "check: failure" begins. The words are the label of the variant that failed.
CHANGES = {
    r"\w+: (forward|backward) raised": "",
    r".*with strided (inputs|cotangents)": _LAID_OUT.format("torch.stack([x, x], -1)[..., 0]"),
    r".*with transposed (inputs|cotangents)": _LAID_OUT.format("x.transpose(0, -1).contiguous().transpose(0, -1)"),
    r".*with channels-last (inputs|cotangents):": _LAID_OUT.format(_CHANNELS_LAST),
    r"train_eval: eval mode does not repeat": _CALLED_AGAIN,
    r"grad_mode: after a call under (\w+)": """observe(eager, eager, calls()[0])
observe(torch.\\1()(module), module, calls()[0])""",
    r"state_dict: loaded into a new": "run = module = build(seed=1)\nmodule.load_state_dict(eager.state_dict())",
    r"repr: repr raised": "repr(module)",
    r"pickle:": _COPIED.format("pickle.loads(pickle.dumps(original))"),
    r"deepcopy:": _COPIED.format("copy.deepcopy(original)"),
    r"checkpoint:": "run = functools.partial(torch.utils.checkpoint.checkpoint, module, use_reentrant=False)",
    r"autocast: .* raised": "other = build()\nobserve(torch.autocast(device)(other), other, calls()[0])",
}
#: A script imports those that it names.
LIBRARIES = ("copy", "functools", "inspect", "pickle", "functorch.compile", "torch._inductor", "torch.utils.checkpoint")
