"""Entries for whole tiny models of transformers and diffusers, with their laws and no rule.

gradspec run benchmarks/models.py --device cpu
"""

import diffusers
import torch
import transformers

from gradspec import Causal, Incremental, ModuleInfo, Padding, randint, randn

SIZES = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 12}
TEXT = {**SIZES, "vocab_size": 11, "num_key_value_heads": 1, "use_cache": False}
IDS = randint(2, 6, low=1, high=11)
PADDED = {"input_ids": IDS, "attention_mask": (torch.arange(6) < torch.tensor([[6], [4]])).long()}
LEFT_PADDED = PADDED | {"attention_mask": PADDED["attention_mask"].flip(1)}
IMAGE = randn(2, 3, 8, 8)
BLOCKS = {"block_out_channels": (4,), "layers_per_block": 1, "norm_num_groups": 2}


def with_cache(model, state, input_ids, attention_mask):
    cache, mask = state or (None, attention_mask[:, :0])
    mask = torch.cat([mask, attention_mask], 1)
    result = model(input_ids=input_ids, attention_mask=mask, past_key_values=cache, use_cache=True)
    return result.logits, (result.past_key_values, mask)


def one_token_at_a_time(model, cache, input_ids):
    """After its first call, Mamba's cache takes single tokens only."""
    logits = []
    for ids in [input_ids] if cache is None else input_ids.split(1, 1):
        result = model(input_ids=ids, cache_params=cache, use_cache=True)
        cache = result.cache_params
        logits.append(result.logits)
    return torch.cat(logits, 1), cache


DECODER = [Causal(dim=1), Padding("attention_mask", dim=1), Incremental(with_cache, dim=1, output="logits")]


def model(model_cls, config, inputs, **options):
    return ModuleInfo(model_cls, init=(config,), inputs=inputs, dtypes="float32", batch_dim=0, **options)


def llama(attention):
    return lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig(**TEXT, attn_implementation=attention))


def unet():
    blocks = {"down_block_types": ("AttnDownBlock2D",), "up_block_types": ("AttnUpBlock2D",)}
    return diffusers.UNet2DModel(sample_size=8, attention_head_dim=2, **blocks, **BLOCKS)


entries = [
    ModuleInfo(unet, inputs=(IMAGE, torch.tensor([3, 500]))),
    ModuleInfo(diffusers.AutoencoderKL, init=BLOCKS | {"latent_channels": 2}, inputs=IMAGE),
    model(
        transformers.LlamaForCausalLM, transformers.LlamaConfig(**TEXT), LEFT_PADDED, laws=DECODER, name="Llama_left"
    ),
    model(
        transformers.Gemma2ForCausalLM,
        transformers.Gemma2Config(**TEXT | {"use_cache": True}, head_dim=4, sliding_window=4),
        LEFT_PADDED,
        laws=DECODER,
    ),
    model(transformers.LlamaForCausalLM, transformers.LlamaConfig(**TEXT), PADDED, laws=DECODER),
    model(
        transformers.GPT2LMHeadModel,
        transformers.GPT2Config(n_embd=8, n_head=2, n_layer=2, n_positions=32, vocab_size=11, use_cache=False),
        PADDED,
        laws=DECODER,
    ),
    model(
        transformers.MambaForCausalLM,
        transformers.MambaConfig(hidden_size=8, state_size=4, num_hidden_layers=2, vocab_size=11, use_cache=False),
        {"input_ids": IDS},
        laws=[Causal(dim=1), Incremental(one_token_at_a_time, dim=1, output="logits")],
    ),
    model(transformers.MixtralForCausalLM, transformers.MixtralConfig(**TEXT, num_local_experts=4), PADDED),
    model(
        transformers.T5ForConditionalGeneration,
        transformers.T5Config(d_model=8, d_kv=4, d_ff=12, num_layers=1, num_heads=2, vocab_size=11, use_cache=False),
        {"input_ids": IDS, "decoder_input_ids": randint(2, 3, high=11)},
    ),
    model(transformers.ViTModel, transformers.ViTConfig(**SIZES, image_size=8, patch_size=4), IMAGE),
    model(
        transformers.ConvNextModel,
        transformers.ConvNextConfig(patch_size=2, num_stages=2, hidden_sizes=[4, 6], depths=[1, 1]),
        IMAGE,
    ),
    model(
        transformers.ResNetModel,
        transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4, 8], depths=[1, 1], layer_type="basic"),
        randn(2, 3, 16, 16),
    ),
    ModuleInfo(llama("sdpa"), name="Llama_sdpa", inputs=PADDED, dtypes=["float32", "bfloat16"], twin=llama("eager")),
]
