"""Seeds, and the global random state of torch, Python and NumPy."""

from __future__ import annotations

import hashlib
import pickle
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from gradspec._core.tensors import from_real_vector

# Cotangents are multiples of 1/128 from 0.5 to 1.5 in size, which every dtype holds exactly.
_COTANGENT_STEPS = 128
_COTANGENT_VALUES = np.r_[0.5 : 1.5 : 1 / _COTANGENT_STEPS, -1.5 : -0.5 : 1 / _COTANGENT_STEPS]
_LONGEST_DRAW = 2**16
# A prime, so that the rows of the noise line up with those of no weight.
_ROW_LENGTH = 4099


def derive_seed(*parts: object) -> int:
    """Return a seed that depends on `parts` alone, and is the same in any process."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=4).digest(), "big")


def generator(*parts: object) -> torch.Generator:
    """Return a new CPU generator whose seed is derived from `parts`."""
    return torch.Generator().manual_seed(derive_seed(*parts))


def seed_globals(seed: int) -> None:
    """Seed the global generators of torch on the CPU, Python and NumPy."""
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


def fingerprint() -> tuple[object, ...]:
    """Return a value that changes when anything draws from a global CPU generator."""
    return torch.get_rng_state().numpy().tobytes(), random.getstate(), pickle.dumps(np.random.get_state(legacy=False))


@contextmanager
def freeze_torch_generators() -> Iterator[None]:
    """A context that puts back torch's generators: the CPU's, and CUDA's if it has started."""
    cpu = torch.get_rng_state()
    cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else None
    try:
        yield
    finally:
        torch.set_rng_state(cpu)
        if cuda is not None:
            torch.cuda.set_rng_state_all(cuda)


@contextmanager
def freeze_python_generators() -> Iterator[None]:
    """A context that puts back the generators of `random` and NumPy.

    They are slow to save, so a run does this once and not for each case.
    """
    python = random.getstate()
    numpy = np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


@contextmanager
def freeze_rng_state() -> Iterator[None]:
    """A context that puts the generators of torch, a started CUDA runtime, Python and NumPy back as they were.

    Examples:
        >>> with freeze_rng_state():
        ...     first = torch.rand(1)
        >>> torch.equal(first, torch.rand(1))
        True
    """
    with freeze_torch_generators(), freeze_python_generators():
        yield


def signed_noise(count: int, source: torch.Generator) -> Tensor:
    """Return random signs times sizes from 0.5 to 1.5, so that no element is too faint to count."""
    noise = torch.empty(count, dtype=torch.float64).uniform_(-1, 1, generator=source)
    return noise.add_(noise.sign(), alpha=0.5)


def noise_on(device: torch.device, count: int, source: torch.Generator) -> Tensor:
    """Return noise like `signed_noise` on a device.

    A long vector is a random column times a random row, which is made on the device in one pass.
    """
    if count <= _LONGEST_DRAW:
        return signed_noise(count, source).to(device)
    rows, columns = (signed_noise(length, source).to(device) for length in (-(-count // _ROW_LENGTH), _ROW_LENGTH))
    return torch.outer(rows, columns).view(-1)[:count]


def noise_like(tensor: Tensor, source: torch.Generator) -> Tensor:
    """Return noise like `signed_noise` with the tensor's shape, dtype and device."""
    return from_real_vector(noise_on(tensor.device, tensor.numel() * (1 + tensor.is_complex()), source), tensor)


def cotangent_for(output: Tensor, seed: int, name: tuple[str, ...]) -> Tensor:
    """Return a random cotangent for an output, on the CPU.

    It depends on the seed, the name and the shape alone. It comes from NumPy, so that modes which record or replay
    torch's random numbers do not see it.
    """
    count = output.numel() * (1 + output.is_complex())
    steps = np.random.default_rng(derive_seed(seed, name)).integers(-_COTANGENT_STEPS, _COTANGENT_STEPS, count)
    return from_real_vector(torch.from_numpy(_COTANGENT_VALUES[steps]), output)
