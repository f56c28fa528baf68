"""Multi-head attention and the transformer."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from modules_db._kit import Maker, Sample, call, entry, refuses, sample
from modules_db.activations import gelu, log_softmax, relu
from modules_db.linear import linear
from modules_db.normalization import layer_norm

_WIDTH = 4
_HEADS = 2
_HIDDEN = 3


def _additive(mask: Tensor, like: Tensor, extra: int) -> Tensor:
    """True forbids. The keys that the module appends are never masked."""
    scores = mask if mask.is_floating_point() else torch.where(mask, -math.inf, 0.0).to(like.dtype)
    return torch.cat([scores, scores.new_zeros(*mask.shape[:-1], extra)], -1)


def _attention(
    m: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[Tensor, Tensor | None]:
    length = 0 if query.dim() == 3 and not m.batch_first else -2
    weights = (
        (m.q_proj_weight, m.k_proj_weight, m.v_proj_weight) if m.in_proj_weight is None else m.in_proj_weight.chunk(3)
    )
    biases = (0, 0, 0) if m.in_proj_bias is None else m.in_proj_bias.chunk(3)
    q, k, v = (
        (x.movedim(length, -2)[..., None, :] * w).sum(-1) + b
        for x, w, b in zip((query, key, value), weights, biases, strict=True)
    )
    appended = [(m.bias_k[0], m.bias_v[0])] if m.bias_k is not None else []
    for more_k, more_v in appended + [(k.new_zeros(1, m.embed_dim),) * 2] * m.add_zero_attn:
        k, v = (torch.cat([x, more.expand(*x.shape[:-2], 1, -1)], -2) for x, more in ((k, more_k), (v, more_v)))
    q, k, v = (x.unflatten(-1, (m.num_heads, -1)).transpose(-3, -2) for x in (q, k, v))
    scores = (q[..., None, :] * k[..., None, :, :]).sum(-1) / math.sqrt(m.head_dim)
    extra = len(appended) + m.add_zero_attn
    if attn_mask is not None:
        scores = scores + _additive(attn_mask, q, extra).view(
            scores.shape[-2:] if attn_mask.dim() == 2 else scores.shape
        )
    if key_padding_mask is not None:
        scores = scores + _additive(key_padding_mask, q, extra)[..., None, None, :]
    shares = log_softmax(scores, -1).exp()
    mixed = (shares[..., None] * v[..., None, :, :]).sum(-2).transpose(-3, -2).flatten(-2)
    reported = shares.mean(-3) if average_attn_weights else shares
    return linear(m.out_proj, mixed).movedim(-2, length), reported if need_weights else None


def _residual(m: Any, x: Tensor, norm: nn.Module, block: Callable[[Tensor], Tensor]) -> Tensor:
    return x + block(layer_norm(norm, x)) if m.norm_first else layer_norm(norm, x + block(x))


def _feed_forward(m: Any, x: Tensor) -> Tensor:
    name = m.activation if isinstance(m.activation, str) else m.activation.__name__
    return linear(m.linear2, {"relu": relu, "gelu": gelu}[name](linear(m.linear1, x)))


def _encoder_layer(
    m: Any, src: Tensor, src_mask: Any = None, src_key_padding_mask: Any = None, is_causal: Any = None
) -> Tensor:
    x = _residual(
        m, src, m.norm1, lambda x: _attention(m.self_attn, x, x, x, src_key_padding_mask, attn_mask=src_mask)[0]
    )
    return _residual(m, x, m.norm2, lambda x: _feed_forward(m, x))


def _decoder_layer(m: Any, tgt: Tensor, memory: Tensor, **masks: Any) -> Tensor:
    def attend(layer: nn.Module, x: Tensor, other: Tensor, side: str) -> Tensor:
        return _attention(
            layer, x, other, other, masks.get(f"{side}_key_padding_mask"), attn_mask=masks.get(f"{side}_mask")
        )[0]

    x = _residual(m, tgt, m.norm1, lambda x: attend(m.self_attn, x, x, "tgt"))
    x = _residual(m, x, m.norm2, lambda x: attend(m.multihead_attn, x, memory, "memory"))
    return _residual(m, x, m.norm3, lambda x: _feed_forward(m, x))


def _encoder(m: Any, x: Tensor, mask: Any = None, src_key_padding_mask: Any = None, is_causal: Any = None) -> Tensor:
    for layer in m.layers:
        x = _encoder_layer(layer, x, mask, src_key_padding_mask)
    return x if m.norm is None else layer_norm(m.norm, x)


def _decoder(m: Any, x: Tensor, memory: Tensor, **masks: Any) -> Tensor:
    for layer in m.layers:
        x = _decoder_layer(layer, x, memory, **masks)
    return x if m.norm is None else layer_norm(m.norm, x)


def _transformer(m: Any, src: Tensor, tgt: Tensor, **masks: Any) -> Tensor:
    return _decoder(
        m.decoder, tgt, _encoder(m.encoder, src, masks.get("src_mask"), masks.get("src_key_padding_mask")), **masks
    )


def _causal(t: Maker, size: int) -> Tensor:
    return torch.ones(size, size, dtype=torch.bool, device=t.device).triu(1)


def _padding(t: Maker) -> Tensor:
    """For two rows of three positions."""
    return t.exactly([[False, False, False], [False, False, True]])


def _attention_samples(t: Maker) -> dict[str, Sample]:
    x = t(2, 3, _WIDTH)
    unusual = call(_WIDTH, _HEADS, bias=False, add_bias_kv=True, add_zero_attn=True, kdim=3, vdim=1)
    return {
        "self_attention": sample(call(_WIDTH, _HEADS, batch_first=True), x, x, x, key_padding_mask=_padding(t)),
        "options_no_batch": sample(
            unusual, t(3, 2, _WIDTH), t(5, 2, 3), t(5, 2, 1), attn_mask=t.fixed(4, 3, 5), average_attn_weights=False
        ),
        "causal_no_batch": sample(
            call(_WIDTH, 1),
            t(3, _WIDTH),
            t(3, _WIDTH),
            t(3, _WIDTH),
            attn_mask=_causal(t, 3),
            is_causal=True,
            need_weights=False,
        ),
        "dropout": Sample(
            call(_WIDTH, _HEADS, dropout=0.25, batch_first=True),
            call(x, t(2, 5, _WIDTH), t(2, 5, _WIDTH)),
            is_random=True,
        ),
    }


_STEADY: dict[str, Any] = {"dim_feedforward": _HIDDEN, "dropout": 0.0, "batch_first": True}
_UNUSUAL = _STEADY | {"activation": "gelu", "layer_norm_eps": 0.125, "norm_first": True, "bias": False}


def _encoder_layer_samples(t: Maker) -> dict[str, Sample]:
    return {
        "relu": sample(call(_WIDTH, _HEADS, **_STEADY), t(2, 3, _WIDTH), src_key_padding_mask=_padding(t)),
        "gelu": sample(call(_WIDTH, _HEADS, **_UNUSUAL), t(2, 3, _WIDTH), src_mask=_causal(t, 3), is_causal=True),
        "additive_mask": sample(call(_WIDTH, _HEADS, **_STEADY), t(2, 3, _WIDTH), src_mask=t.fixed(3, 3)),
        "dropout_no_batch": Sample(call(_WIDTH, 1, _HIDDEN), call(t(3, _WIDTH)), is_random=True),
    }


def _decoder_layer_samples(t: Maker) -> dict[str, Sample]:
    masks = {"tgt_mask": _causal(t, 5), "tgt_is_causal": True, "memory_key_padding_mask": _padding(t)}
    return {
        "gelu": sample(call(_WIDTH, _HEADS, **_UNUSUAL), t(2, 5, _WIDTH), t(2, 3, _WIDTH), **masks),
        "dropout_no_batch": Sample(call(_WIDTH, 1, _HIDDEN), call(t(3, _WIDTH), t(1, _WIDTH)), is_random=True),
    }


def _stack(kind: str, count: int, **options: Any) -> Any:
    return call(getattr(nn, f"Transformer{kind}Layer")(_WIDTH, _HEADS, **_STEADY), count, **options)


def _encoder_samples(t: Maker) -> dict[str, Sample]:
    options = {"norm": nn.LayerNorm(_WIDTH), "enable_nested_tensor": False, "mask_check": False}
    return {
        "padded": sample(_stack("Encoder", 1), t(2, 3, _WIDTH), src_key_padding_mask=_padding(t)),
        "options_no_batch": sample(_stack("Encoder", 2, **options), t(3, _WIDTH), mask=_causal(t, 3)),
    }


def _transformer_samples(t: Maker) -> dict[str, Sample]:
    encoder = nn.TransformerEncoder(*_stack("Encoder", 1).args)
    decoder = nn.TransformerDecoder(*_stack("Decoder", 1).args)
    masks = {"tgt_mask": _causal(t, 5), "src_key_padding_mask": _padding(t), "memory_key_padding_mask": _padding(t)}
    return {
        "options": sample(call(_WIDTH, _HEADS, 1, 1, **_UNUSUAL), t(2, 3, _WIDTH), t(2, 5, _WIDTH), **masks),
        "custom_no_batch": sample(
            call(_WIDTH, _HEADS, custom_encoder=encoder, custom_decoder=decoder), t(3, _WIDTH), t(1, _WIDTH)
        ),
    }


entries = [
    entry(
        nn.MultiheadAttention,
        _attention,
        _attention_samples,
        lambda t: [refuses("heads", call(5, 2), None, AssertionError, "divisible by num_heads")],
        train_and_eval_differ=True,
    ),
    entry(
        nn.TransformerEncoderLayer,
        _encoder_layer,
        _encoder_layer_samples,
        lambda t: [refuses("activation", call(_WIDTH, _HEADS, activation="tanh"), None, RuntimeError, "relu/gelu")],
        train_and_eval_differ=True,
    ),
    entry(nn.TransformerDecoderLayer, _decoder_layer, _decoder_layer_samples, train_and_eval_differ=True),
    entry(nn.TransformerEncoder, _encoder, _encoder_samples, train_and_eval_differ=True),
    entry(
        nn.TransformerDecoder,
        _decoder,
        lambda t: {
            "normed": sample(
                _stack("Decoder", 2, norm=nn.LayerNorm(_WIDTH)),
                t(2, 1, _WIDTH),
                t(2, 3, _WIDTH),
                memory_mask=t.fixed(1, 3),
            )
        },
    ),
    entry(nn.Transformer, _transformer, _transformer_samples),
]
