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
from gradspec._checks.shared.layer_trace import LayerCall
from gradspec._checks.stored.initial_weights import Distribution
from gradspec._checks.stored.interface import Interface, Signature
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
_OPTIONAL_SECTION = "inference"
#: The details are JSON. They lie in the tensor file as bytes, since they would swell the manifest.
_DETAILS = "details"
_Section = list[tuple[dict[str, Any], Tensor]]


@attrs.frozen(kw_only=True)
class Details:
    """What a snapshot knows of the module besides the tensors of one step."""

    weights_seed: int
    #: The metadata of the state_dict, by the path of the submodule.
    versions: dict[str, dict[str, Any]]
    #: The names of the parameters that require a gradient.
    trainable: list[str]
    #: The inputs and parameters to which backward gave no gradient.
    without_gradient: list[str]
    interface: Interface
    #: A hash of each tensor of the state_dict, as the constructor left it under `weights_seed`.
    initial_digests: dict[str, str]
    initial_distributions: dict[str, Distribution]
    #: The calls of the layers in the step, and in the inference without gradients.
    layers: list[LayerCall]
    inference_layers: list[LayerCall]

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Details:
        converted: dict[str, Any] = {
            "interface": {label: Signature(**signature) for label, signature in fields["interface"].items()},
            "initial_distributions": {
                name: Distribution(**distribution) for name, distribution in fields["initial_distributions"].items()
            },
            "layers": [LayerCall.from_json(call) for call in fields["layers"]],
            "inference_layers": [LayerCall.from_json(call) for call in fields["inference_layers"]],
        }
        return cls(**{name: fields[name] for name in attrs.fields_dict(cls)} | converted)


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
    #: The outputs of eval mode without gradients. Snapshots of gradspec 0.3 have neither these nor details.
    inference: Parts = attrs.Factory(dict)
    details: Details | None = None


def snapshot_name(entry: str, sample: str, dtype: torch.dtype, training: bool) -> str:
    return f"{entry}[{sample}] {dtype_name(dtype)} {'train' if training else 'eval'}"


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _described_parts(parts: Parts) -> _Section:
    return [({"key": key, "label": label}, tensor) for key, (label, tensor) in parts.items()]


def encoded(name: str, snapshot: Snapshot) -> tuple[dict[str, Any], bytes]:
    """Return a snapshot's record for the manifest, and the content of its file."""
    import safetensors.torch

    sections: dict[str, _Section] = {
        "weights": [({"name": key}, tensor) for key, tensor in snapshot.weights.items()],
        "inputs": [({"name": key}, tensor) for key, tensor in snapshot.inputs.items()],
        "cotangents": [({"key": key}, tensor) for key, tensor in snapshot.cotangents.items()],
        "results": _described_parts(snapshot.results),
        "draws": [({"distribution": distribution}, tensor) for distribution, tensor in snapshot.draws],
        _OPTIONAL_SECTION: _described_parts(snapshot.inference),
    }
    tensors = {}
    record: dict[str, Any] = {"run_seed": snapshot.run_seed, "seed": snapshot.seed}
    for section, items in sections.items():
        record[section] = [facts | {"complex": tensor.is_complex()} for facts, tensor in items]
        for index, (_, tensor) in enumerate(items):
            values = contiguous(tensor.detach().cpu())
            if values.is_complex():  # safetensors has no complex dtype.
                values = torch.view_as_real(values.resolve_conj())
            tensors[f"{section}.{index}"] = values
    if snapshot.details is not None:
        text = json.dumps(attrs.asdict(snapshot.details))
        tensors[_DETAILS] = torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)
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
    """Return the manifest of a folder. Raise UsageError if it is missing, damaged or of a later format."""
    path = Path(folder, MANIFEST)
    return _parsed(path, read_text(path))


def _section(name: str, described: list[dict[str, Any]], tensors: dict[str, Tensor]) -> _Section:
    """Pair the manifest's facts about each tensor of a section with the tensor from the file."""
    section = []
    for index, facts in enumerate(described):
        tensor = tensors[f"{name}.{index}"]
        section.append((facts, torch.view_as_complex(tensor) if facts["complex"] else tensor))
    return section


def _as_parts(section: _Section) -> Parts:
    return {tuple(facts["key"]): Part(facts["label"], tensor) for facts, tensor in section}


def _decoded(record: dict[str, Any], content: bytes) -> Snapshot:
    import safetensors.torch

    tensors = safetensors.torch.load(content)
    sections = {name: _section(name, record[name], tensors) for name in _SECTIONS}
    details = None
    if _DETAILS in tensors:
        details = Details.from_json(json.loads(tensors[_DETAILS].numpy().tobytes()))
    return Snapshot(
        run_seed=int(record["run_seed"]),
        seed=int(record["seed"]),
        weights={facts["name"]: tensor for facts, tensor in sections["weights"]},
        inputs={facts["name"]: tensor for facts, tensor in sections["inputs"]},
        cotangents={tuple(facts["key"]): tensor for facts, tensor in sections["cotangents"]},
        results=_as_parts(sections["results"]),
        draws=[Draw(tuple(facts["distribution"]), tensor) for facts, tensor in sections["draws"]],
        inference=_as_parts(_section(_OPTIONAL_SECTION, record.get(_OPTIONAL_SECTION, []), tensors)),
        details=details,
    )


def read_snapshot(folder: PathLike, name: str) -> Snapshot:
    record = read_manifest(folder)["snapshots"].get(name)
    if record is None:
        raise UsageError(f"{folder} has no snapshot of {name}; take one with `gradspec snapshot`")
    try:
        path = Path(folder, Path(record["file"]).name)
        content = path.read_bytes()
        if _digest(content) != record["sha256"]:
            raise UsageError(f"{path} is damaged: its checksum is not the one in {MANIFEST}")
        return _decoded(record, content)
    except OSError as error:
        raise UsageError(f"cannot read {error.filename}: {error.strerror}") from None
    except (KeyError, TypeError) as error:
        raise UsageError(f"{Path(folder, MANIFEST)} is damaged in the record of {name} ({summarize(error)})") from None
