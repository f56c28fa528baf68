"""For each check, the fault that its explanation describes."""

import threading

import torch
import torch.nn.functional as F
from helpers import Apply, custom
from torch import nn

from gradspec import (
    Causal,
    ErrorModuleInput,
    FunctionInput,
    Incremental,
    Law,
    ModuleInfo,
    ModuleInput,
    Padding,
    randmask,
    randn,
)


def entry(module_cls, **options):
    return ModuleInfo(module_cls, **{"inputs": randn(4, 5), "dtypes": "float32", "name": "Layer"} | options)


def applying(function, *shapes, **options):
    return entry(lambda: Apply(function, *shapes), **options)


def linear(forward=nn.Linear.forward, made=None, **members):
    """A Linear(5, 5) with other methods, and with the attributes that `made` gives."""

    def construct(self, device=None, dtype=None, inplace=False):
        nn.Linear.__init__(self, 5, 5, device=device, dtype=dtype)
        self.inplace = inplace
        for name, value in (made(self) if made else {}).items():
            setattr(self, name, value)

    return type("Layer", (nn.Linear,), {"__init__": construct, "forward": forward, **members})


class WrongTangent(torch.autograd.Function):
    forward = staticmethod(lambda x: 2 * x)
    setup_context = staticmethod(lambda ctx, inputs, output: None)
    backward = staticmethod(lambda ctx, cotangent: 2 * cotangent)
    jvp = staticmethod(lambda ctx, tangent: tangent)


class WrongBatchRule(torch.autograd.Function):
    forward = staticmethod(lambda x: x.cumsum(0))
    setup_context = staticmethod(lambda ctx, inputs, output: None)
    backward = staticmethod(lambda ctx, cotangent: cotangent.flip(0).cumsum(0).flip(0))
    vmap = staticmethod(lambda info, axes, x: (x.cumsum(0), 0))


def raw_memory(tensor, start, count):
    """What a pointer to the tensor reaches, whatever its shape says."""
    return tensor.detach().as_strided((count,), (1,), tensor.storage_offset() + start)


def in_whole_blocks(x):
    out = torch.empty(x.shape, dtype=x.dtype)
    room = out.untyped_storage().nbytes() // out.element_size() - out.storage_offset()
    count = min(room, -(-x.numel() // 16) * 16)
    raw_memory(out, 0, count).copy_(F.pad(x.flatten(), (0, count - x.numel()), value=1.0))
    return out


def with_narrow_offsets(x):
    offsets = torch.arange(len(x), dtype=torch.int32) * x.stride(0)
    return torch.stack([raw_memory(x, offset, x.shape[1]) for offset in offsets.tolist()])


class DetachedInScript(nn.Module):
    def forward(self, x):
        return x * (x.detach() if torch.jit.is_scripting() else x)


class Locked(nn.Tanh):
    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()


class Grows(nn.Module):
    length = 0

    def forward(self, x):
        self.length += 1
        return x.repeat(self.length, 1).sum(0)


class Pooled(nn.Module):
    def forward(self, x, mask):
        return (x * mask[..., None]).mean(1)


class DropsMask(nn.Module):
    def forward(self, x, mask):
        x.masked_fill(mask, 0)
        return x.sin()


@torch.library.custom_op("manual::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    return x.mul_(2).clone()


double.register_fake(torch.empty_like)
double.register_autograd(lambda ctx, cotangent: 2 * cotangent)


def caching(self, x):
    self.cached = 2 * self.weight if self.cached is None else self.cached
    return x @ self.cached


def caching_in_eval(self, x):
    if self.training:
        return x @ (2 * self.weight)
    self.cached = 2 * self.weight.detach() if self.cached is None else self.cached
    return x @ self.cached


def annealed(self, x):
    self.calls += 1
    return (x * self.calls).sin()


def with_unwritten_row(x):
    padded = torch.empty(5, 5)
    padded[:4] = x
    return padded * (torch.arange(5) < 4)[:, None]


def first_block_only(x):
    return torch.cat([x[:16].tanh(), 0 * x[16:]])


def too_narrow(*_, **__):
    sample = ModuleInput(FunctionInput(), FunctionInput(torch.ones(2, 3)))
    return [ErrorModuleInput(sample, error_on="forward", error_type=ValueError)]


def scaled(self, x):
    return x * self.scale


def in_eager_only(x):
    return x if torch.compiler.is_compiling() else x.clamp(min=0)


def centred_on_all_ranks(x):
    total = x.sum(0)
    torch.distributed.all_reduce(total.detach())
    return x - total / (len(x) * torch.distributed.get_world_size())


def following_its_rows(self, x):
    output = (x - self.centre) @ self.weight
    self.centre.lerp_(x.detach().mean(0), 0.5)
    return output


def columns_then_rows(module, mesh):
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    return parallelize_module(module, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})


SEQUENCE = {"inputs": randn(2, 6, 3)}
ELU = entry(nn.ELU, batch_dim=0)
FAULTY = {
    "forward": entry(nn.GELU, init="tanh", reference_fn=lambda module, params, x: F.gelu(x)),
    "precision": applying(lambda x: (x + 100).square().mean(-1) - (x + 100).mean(-1).square(), dtypes="bfloat16"),
    "errors": entry(nn.Tanh, module_error_inputs_func=too_narrow),
    "grad": applying(custom(torch.add, lambda g, x, bias: (g, g.mean(0))), 5),
    "gradgrad": applying(custom(torch.exp, lambda g, x: g * x.exp().detach())),
    "forward_ad": applying(WrongTangent.apply),
    "vmap": applying(WrongBatchRule.apply),
    "noncontiguous": applying(lambda x: x.view(-1)),
    "memory_format": applying(lambda x: x.view(2, -1), inputs=randn(2, 3, 2, 2)),
    "inplace": entry(linear(lambda self, x: x.relu_())),
    "train_eval": applying(lambda x: F.dropout(x, 0.5)),
    "grad_mode": entry(linear(caching, cached=None)),
    "registration": entry(linear(lambda self, x: self.layers[0](x), lambda self: {"layers": [nn.Linear(5, 5)]})),
    "state_dict": entry(linear(scaled, lambda self: {"scale": torch.randn(5)})),
    "repr": entry(linear(extra_repr=lambda self: f"width={self.width}")),
    "pickle": entry(Locked),
    "deepcopy": entry(linear(lambda self, x: self.project(x), lambda self: {"project": lambda x: x @ self.weight})),
    "factory_kwargs": entry(linear(scaled, lambda self: {"scale": nn.Parameter(torch.ones(5))})),
    "conversion": entry(linear(lambda self, x: x @ self.mixer, lambda self: {"mixer": torch.eye(5)})),
    "device_placement": applying(lambda x: x + torch.arange(5)),
    "meta_init": entry(linear(scaled, lambda self: {"scale": torch.ones(5)})),
    "batch_independence": applying(lambda x: x.softmax(0), batch_dim=0),
    "training_loop": entry(linear(caching_in_eval, cached=None)),
    "unused": entry(DropsMask, inputs=(randn(4, 5), randmask(4, 5))),
    "twin": applying(first_block_only, twin=nn.Tanh, batch_dim=0),
    "uninitialized": applying(with_unwritten_row),
    "bounds": applying(custom(in_whole_blocks, lambda g, x: g)),
    "large_offsets": applying(custom(with_narrow_offsets, lambda g, x: g)),
    "custom_ops": applying(double),
    "causality": applying(lambda x: x - x.mean(1, keepdim=True), laws=Causal(dim=1), **SEQUENCE),
    "padding": entry(
        Pooled, inputs=(randn(2, 4, 3), torch.arange(4) < torch.tensor([[4], [2]])), laws=Padding("mask", dim=1)
    ),
    "incremental": applying(
        lambda x: x + torch.arange(x.shape[1])[:, None],
        laws=Incremental(lambda module, state, x: (module(x), None), dim=1),
        **SEQUENCE,
    ),
    "law": entry(nn.ReLU, laws=Law("odd", lambda m, x: -m(x), lambda m, x: m(-x))),
    "jit_script": entry(DetachedInScript),
    "jit_trace": applying(lambda x: x / x.detach().abs().max().item()),
    "jit_autodiff": entry(nn.Tanh, dtypes="complex64"),
    "compile": applying(in_eager_only),
    "aot_autograd": entry(nn.GRU, init={"input_size": 5, "hidden_size": 3, "num_layers": 2, "dropout": 0.5}),
    "dynamic_shapes": applying(lambda x: torch.stack([row.sin() for row in x.unbind()]), batch_dim=0),
    "export": applying(in_eager_only),
    "device_parity": ELU,
    "compile_once": entry(Grows),
    "replicas": ELU,
    "bounded_shapes": entry(nn.MSELoss, inputs=(randn(4, 5), randn(4, 5)), batch_dim=0),
    "edge_values": applying(lambda x: x.square().sum(-1).sqrt()),
    "meta_load": entry(linear(scaled, lambda self: {"scale": nn.Buffer(torch.arange(5.0), persistent=False)})),
    "autocast": applying(custom(torch.mm, lambda g, x, w: (g @ w.T, x.T @ g)), (5, 2)),
    "checkpoint": entry(linear(annealed, calls=0)),
    "inductor": applying(in_eager_only),
    "spmd": ELU,
    "ddp": applying(centred_on_all_ranks, batch_dim=0),
    "fsdp": entry(linear(following_its_rows, lambda self: {"centre": nn.Buffer(torch.randn(5))}), batch_dim=0),
    "parallel": entry(lambda: nn.Sequential(nn.Linear(5, 8), nn.GLU(), nn.Linear(4, 5)), parallel=columns_then_rows),
    "onnx": entry(nn.AvgPool2d, init={"kernel_size": 2, "divisor_override": 3}, inputs=randn(1, 1, 4, 4)),
    "aot_inductor": applying(in_eager_only),
    "snapshot": ModuleInfo(
        lambda: nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.3), nn.GELU("tanh")),
        name="block",
        inputs=randn(5, 3),
        dtypes="float32",
    ),
}
