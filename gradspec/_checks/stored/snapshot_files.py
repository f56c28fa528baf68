"""A folder of snapshots: `snapshot.json`, and a safetensors file for each sample, dtype and mode. Never a pickle."""

from __future__ import annotations

import functools
import hashlib
import json
import re
from pathlib import Path
from typing import Any

import attrs
import torch
from torch import Tensor

from gradspec._backends.draws import Draw
from gradspec._core.dtypes import dtype_name
from gradspec._core.errors import UsageError, summarize
from gradspec._core.files import PathLike, read_text, write_atomically
from gradspec._core.rng import derive_seed
from gradspec._core.tensors import contiguous
from gradspec._engine.observation import Key, Part, Parts

FORMAT = 1
MANIFEST = "snapshot.json"
_LONGEST_NAME = 80
#: The tensors of a file are grouped under these names.
_SECTIONS = ("weights", "inputs", "cotangents", "results", "draws")


@attrs.frozen(kw_only=True)
class Snapshot:
    """One forward and backward pass."""

    #: Those of the run and of the case. They decide whatever is random and not stored.
    run_seed: int
    seed: int
    weights: dict[str, Tensor]
    inputs: dict[str, Tensor]
    cotangents: dict[Key, Tensor]
    results: Parts
    draws: list[Draw]


def snapshot_name(entry: str, sample: str, dtype: torch.dtype, training: bool) -> str:
    return f"{entry}[{sample}] {dtype_name(dtype)} {'train' if training else 'eval'}"


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def encoded(name: str, snapshot: Snapshot) -> tuple[dict[str, Any], bytes]:
    """Its record for the manifest, and the content of its file."""
    import safetensors.torch

    described: dict[str, list[tuple[dict[str, Any], Tensor]]] = {
        "weights": [({"name": key}, each) for key, each in snapshot.weights.items()],
        "inputs": [({"name": key}, each) for key, each in snapshot.inputs.items()],
        "cotangents": [({"key": key}, each) for key, each in snapshot.cotangents.items()],
        "results": [({"key": key, "label": label}, each) for key, (label, each) in snapshot.results.items()],
        "draws": [({"distribution": distribution}, each) for distribution, each in snapshot.draws],
    }
    tensors = {}
    record: dict[str, Any] = {"run_seed": snapshot.run_seed, "seed": snapshot.seed}
    for section, items in described.items():
        record[section] = [facts | {"complex": tensor.is_complex()} for facts, tensor in items]
        for at, (_, tensor) in enumerate(items):
            tensor = contiguous(tensor.detach().cpu())
            tensors[f"{section}.{at}"] = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    content = safetensors.torch.save(tensors)
    stem = re.sub(r"[^A-Za-z0-9]+", "_", name)[:_LONGEST_NAME]
    file = f"{stem}_{derive_seed(name):08x}.safetensors"
    return {"file": file, "sha256": _digest(content), **record}, content


def write_manifest(folder: Path, environment: dict[str, Any], records: dict[str, Any]) -> None:
    content = {"format": FORMAT, "environment": environment, "snapshots": records}
    write_atomically(folder / MANIFEST, json.dumps(content, indent=1) + "\n")


@functools.lru_cache(maxsize=4)
def _parsed(path: Path, text: str) -> dict[str, Any]:
    try:
        manifest = json.loads(text)
        version = manifest["format"]
        is_whole = isinstance(manifest["snapshots"], dict) and isinstance(manifest["environment"], dict)
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise UsageError(f"{path} is damaged ({summarize(error)})") from None
    if type(version) is int and version > FORMAT:
        raise UsageError(f"{path} has format {version}, newer than this gradspec's {FORMAT}; upgrade it")
    if version != FORMAT or not is_whole:
        raise UsageError(f"{path} is damaged: it is no manifest of format {FORMAT}")
    return manifest


def read_manifest(folder: PathLike) -> dict[str, Any]:
    path = Path(folder, MANIFEST)
    return _parsed(path, read_text(path))


def _sections(record: dict[str, Any], content: bytes) -> dict[str, list[tuple[dict[str, Any], Tensor]]]:
    import safetensors.torch

    tensors = safetensors.torch.load(content)

    def tensor(name: str, facts: dict[str, Any]) -> Tensor:
        return torch.view_as_complex(tensors[name]) if facts["complex"] else tensors[name]

    return {
        section: [(facts, tensor(f"{section}.{at}", facts)) for at, facts in enumerate(record[section])]
        for section in _SECTIONS
    }


def read_snapshot(folder: PathLike, name: str) -> Snapshot:
    record = read_manifest(folder)["snapshots"].get(name)
    if record is None:
        raise UsageError(f"{folder} has no snapshot of {name}; take one with `gradspec snapshot`")
    try:
        path = Path(folder, Path(record["file"]).name)
        content = path.read_bytes()
        if _digest(content) != record["sha256"]:
            raise UsageError(f"{path} is damaged: its checksum is not the one in {MANIFEST}")
        sections = _sections(record, content)
        return Snapshot(
            run_seed=int(record["run_seed"]),
            seed=int(record["seed"]),
            weights={facts["name"]: each for facts, each in sections["weights"]},
            inputs={facts["name"]: each for facts, each in sections["inputs"]},
            cotangents={tuple(facts["key"]): each for facts, each in sections["cotangents"]},
            results={tuple(facts["key"]): Part(facts["label"], each) for facts, each in sections["results"]},
            draws=[Draw(tuple(facts["distribution"]), each) for facts, each in sections["draws"]],
        )
    except OSError as error:
        raise UsageError(f"cannot read {error.filename}: {error.strerror}") from None
    except (KeyError, TypeError) as error:
        raise UsageError(f"{Path(folder, MANIFEST)} is damaged in the record of {name} ({summarize(error)})") from None
