"""Sparse and nested tensors, as the values that they store and a way back from those."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from gradspec._core.tensors import dense, in_layout_of, is_plain, overlaps

_COMPRESSED_INDICES = {
    torch.sparse_csr: ("crow_indices", "col_indices"),
    torch.sparse_bsr: ("crow_indices", "col_indices"),
    torch.sparse_csc: ("ccol_indices", "row_indices"),
    torch.sparse_bsc: ("ccol_indices", "row_indices"),
}


def has_stored_values(tensor: Tensor) -> bool:
    is_sparse = tensor.layout == torch.sparse_coo or tensor.layout in _COMPRESSED_INDICES
    return is_plain(tensor) or is_sparse or tensor.is_nested


def stored_values(tensor: Tensor) -> Tensor:
    """The elements that can vary, as a dense tensor with no graph."""
    tensor = tensor.detach()
    if is_plain(tensor):
        return tensor
    if tensor.layout == torch.sparse_coo:
        return tensor.coalesce().values()
    return dense(tensor) if tensor.layout == torch.strided else tensor.values()


def with_stored_values(model: Any, values: Tensor) -> Tensor:
    """A tensor with the structure of `model` that stores these values, and passes its gradient on to them."""
    if is_plain(model):
        return values if overlaps(values) else in_layout_of(model, values)
    model = model.detach()
    if model.layout == torch.sparse_coo:
        return torch.sparse_coo_tensor(model.coalesce().indices().to(values.device), values, model.shape)
    if model.layout in _COMPRESSED_INDICES:
        major, minor = (getattr(model, name)().to(values.device) for name in _COMPRESSED_INDICES[model.layout])
        return torch.sparse_compressed_tensor(major, minor, values, model.shape, layout=model.layout)
    if model.layout == torch.jagged:
        ragged = next(axis for axis, size in enumerate(model.shape) if not isinstance(size, int))
        return torch.nested.nested_tensor_from_jagged(values.clone(), model.offsets(), model.lengths(), ragged)
    rows = model.unbind()
    parts = values.split([row.numel() for row in rows])
    return torch.nested.as_nested_tensor([part.view(row.shape) for part, row in zip(parts, rows, strict=True)])
