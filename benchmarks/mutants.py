"""Faulty versions of the database's modules. Each is made by hooks, so that the entry's reference still fits."""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map_only


def _one_element(tensor):
    factors = torch.ones(tensor.numel(), dtype=tensor.dtype)
    factors[len(factors) // 2] = 1.1
    return tensor * factors.view(tensor.shape)


def _without_last_term(tensor):
    kept = torch.ones(tensor.numel(), dtype=tensor.dtype)
    kept[-1] = 0
    return tensor * kept.view(tensor.shape)


CHANGES = {
    "scale": lambda tensor: 1.001 * tensor,
    "sign": torch.neg,
    "one element": _one_element,
    "a dropped term": _without_last_term,
    "lower precision": lambda tensor: tensor + (tensor.bfloat16().to(tensor.dtype) - tensor).detach(),
}


class _ChangeGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, change):
        ctx.change = change
        return tensor.clone()

    @staticmethod
    def backward(ctx, cotangent):
        return ctx.change(cotangent), None


def _in_backward(change):
    return lambda tensor: _ChangeGradient.apply(tensor, change)


def _on_floating(change, tree):
    return tree_map_only(
        torch.Tensor, lambda each: change(each) if each.is_floating_point() and each.numel() else each, tree
    )


def _at_outputs(change, module):
    module.register_forward_hook(lambda _module, _args, result: _on_floating(change, result))


def _at_first_input(change, module):
    module.register_forward_pre_hook(lambda _module, args: (*_on_floating(change, args[:1]), *args[1:]))


def _at_parameter(name, change, module):
    def swap(module, _args):
        module.original = [module._parameters[name]]
        module._parameters[name] = change(module._parameters[name])

    def put_back(module, _args, _result):
        (module._parameters[name],) = vars(module).pop("original")

    module.register_forward_pre_hook(swap)
    module.register_forward_hook(put_back, always_call=True)


def _ignoring(name, default, in_forward, module):
    def mix(module, args, kwargs, result):
        other = copy.copy(module)
        setattr(other, name, default)
        pairs = zip(tree_leaves(result), tree_leaves(other.forward(*args, **kwargs)), strict=True)
        mixed = {
            id(right): wrong if in_forward else right.detach() + (wrong - wrong.detach()) for right, wrong in pairs
        }
        return _on_floating(lambda each: mixed[id(each)], result)

    module.register_forward_hook(mix, with_kwargs=True)


class Mutation(NamedTuple):
    side: str
    kind: str
    place: str
    apply: Callable


def mutations_of(module):
    places = {"the output": _at_outputs, "the input": _at_first_input}
    own = [name for name, _ in module.named_parameters(recurse=False)]
    places |= {name: functools.partial(_at_parameter, name) for name in own[-1:]}
    for kind, change in CHANGES.items():
        yield Mutation("forward", kind, "the output", functools.partial(_at_outputs, change))
        for place, at in places.items():
            yield Mutation("backward", kind, place, functools.partial(at, _in_backward(change)))
    for name, parameter in inspect.signature(type(module).__init__).parameters.items():
        value = vars(module).get(name, parameter.default)
        if type(value) is type(parameter.default) and value != parameter.default:
            for side in ("forward", "backward"):
                ignoring = functools.partial(_ignoring, name, parameter.default, side == "forward")
                yield Mutation(side, "an ignored option", name, ignoring)
