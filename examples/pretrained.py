"""Checks a pretrained language model as it is. It needs transformers, and downloads 350 MB: python pretrained.py"""

import transformers

import gradspec

model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2", pad_token="<|endoftext|>")
batch = tokenizer(["The quick brown fox jumps over the lazy dog.", "Hello, world."], padding=True, return_tensors="pt")
laws = [gradspec.Causal(dim=1), gradspec.Padding("attention_mask", dim=1)]
print(gradspec.check_module(model, (), dict(batch), checks=["grad", "laws"], devices="cpu", laws=laws))
