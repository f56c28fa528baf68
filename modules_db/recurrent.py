"""Recurrent layers and their cells."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

from gradspec import ModuleInfo
from modules_db._kit import Maker, Sample, call, entry, refuses, sample
from modules_db.activations import relu, sigmoid

State = tuple[Tensor, ...]


def _step(kind: str, m: Any, suffix: str, x: Tensor, state: State) -> State:
    def mapped(name: str, value: Tensor) -> Tensor:
        bias = getattr(m, f"bias_{name}{suffix}", None)
        return (value[..., None, :] * getattr(m, f"weight_{name}{suffix}")).sum(-1) + (0 if bias is None else bias)

    from_input = mapped("ih", x)
    from_state = mapped("hh", state[0])
    if kind == "RNN":
        return ((relu if m.nonlinearity == "relu" else torch.tanh)(from_input + from_state),)
    if kind == "GRU":
        reset, update, new = from_input.chunk(3, -1)
        reset_h, update_h, new_h = from_state.chunk(3, -1)
        keep = sigmoid(update + update_h)
        return ((1 - keep) * (new + sigmoid(reset + reset_h) * new_h).tanh() + keep * state[0],)
    enter, forget, new, leave = (from_input + from_state).chunk(4, -1)
    cell = sigmoid(forget) * state[1] + sigmoid(enter) * new.tanh()
    hidden = sigmoid(leave) * cell.tanh()
    return mapped("hr", hidden) if getattr(m, "proj_size", 0) else hidden, cell


def _initial(kind: str, m: Any, given: Any, like: Tensor, *leading: int) -> State:
    if given is not None:
        return given if kind == "LSTM" else (given,)
    widths = (getattr(m, "proj_size", 0) or m.hidden_size, m.hidden_size)[: 1 + (kind == "LSTM")]
    return tuple(like.new_zeros(*leading, width) for width in widths)


def _cell(kind: str, m: Any, x: Tensor, hx: Any = None) -> Any:
    state = _step(kind, m, "", x, _initial(kind, m, hx, x, *x.shape[:-1]))
    return state if kind == "LSTM" else state[0]


def _sequence(kind: str, m: Any, steps: Tensor, start: State) -> tuple[Tensor, State]:
    """Time is the first axis. `start` holds a state for each layer and direction."""
    ends: list[State] = []
    for layer in range(m.num_layers):
        directions = []
        for way in ("", "_reverse")[: 1 + m.bidirectional]:
            state = tuple(part[len(ends)] for part in start)
            outputs = []
            for x in steps.flip(0) if way else steps:
                state = _step(kind, m, f"_l{layer}{way}", x, state)
                outputs.append(state[0])
            directions.append(torch.stack(outputs[::-1] if way else outputs))
            ends.append(state)
        steps = torch.cat(directions, -1)
    return steps, tuple(map(torch.stack, zip(*ends, strict=True)))


def _packed(kind: str, m: Any, packed: PackedSequence, count: int) -> tuple[PackedSequence, State]:
    """Each sequence on its own."""
    by_time = packed.data.split(packed.batch_sizes.tolist())
    runs = []
    for row in range(len(by_time[0])):
        steps = torch.stack([rows[row] for rows in by_time if row < len(rows)])
        runs.append(_sequence(kind, m, steps, _initial(kind, m, None, steps, count)))
    data = torch.stack([runs[row][0][time] for time, rows in enumerate(by_time) for row in range(len(rows))])
    state = tuple(
        torch.stack(parts, 1)[:, packed.unsorted_indices] for parts in zip(*(end for _, end in runs), strict=True)
    )
    return PackedSequence(data, *packed[1:]), state


def _layers(kind: str, m: Any, x: Any, hx: Any = None) -> tuple[Any, Any]:
    count = m.num_layers * (1 + m.bidirectional)
    output: Any
    if isinstance(x, PackedSequence):
        output, state = _packed(kind, m, x, count)
    else:
        time = int(m.batch_first and x.dim() == 3)
        steps = x.transpose(0, time)
        steps, state = _sequence(kind, m, steps, _initial(kind, m, hx, x, count, *steps.shape[1:-1]))
        output = steps.transpose(0, time)
    return output, state if kind == "LSTM" else state[0]


def _state(t: Maker, kind: str, *shape: int, projected: int | None = None) -> Any:
    return (t(*shape[:-1], projected or shape[-1]), t(*shape)) if kind == "LSTM" else t(*shape)


def _layer_samples(t: Maker, kind: str) -> dict[str, Sample]:
    own_options: dict[str, dict[str, Any]] = {"RNN": {"nonlinearity": "relu"}, "LSTM": {"proj_size": 1}, "GRU": {}}
    own = own_options[kind]
    packed = pack_padded_sequence(t.fixed(3, 2, 3), [2, 3], enforce_sorted=False)
    stacked = call(3, 2, num_layers=2, bias=False, bidirectional=True, batch_first=True, **own)
    return {
        "default_no_batch": sample(call(3, 2), t(3, 3), _state(t, kind, 1, 2)),
        "stacked": sample(stacked, t(3, 2, 3), hx=_state(t, kind, 4, 3, 2, projected=1)),
        "packed_no_batch": sample(call(3, 2, bidirectional=True), PackedSequence(t.of(packed.data), *packed[1:])),
        "dropout_no_batch": Sample(call(1, 3, num_layers=2, dropout=0.25), call(t(2, 2, 1)), is_random=True),
    }


def _cell_samples(t: Maker, kind: str) -> dict[str, Sample]:
    own = {"nonlinearity": "relu"} if kind == "RNN" else {}
    return {
        "default": sample(call(5, 2), t(3, 5), _state(t, kind, 3, 2)),
        "options_no_batch": sample(call(1, 3, bias=False, **own), t(1), hx=_state(t, kind, 3)),
        "no_state": sample(call(3, 1), t(2, 3)),
    }


def _family(kind: str) -> list[ModuleInfo]:
    def wrong_width(t: Maker) -> list[Any]:
        return [refuses("features", call(3, 2), call(t(2, 4)), RuntimeError, "input.size")]

    return [
        entry(
            getattr(nn, kind),
            functools.partial(_layers, kind),
            lambda t: _layer_samples(t, kind),
            wrong_width,
            train_and_eval_differ=True,
        ),
        entry(
            getattr(nn, f"{kind}Cell"), functools.partial(_cell, kind), lambda t: _cell_samples(t, kind), wrong_width
        ),
    ]


entries = [each for kind in ("RNN", "GRU", "LSTM") for each in _family(kind)]
