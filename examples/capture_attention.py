"""Record the attention calls that a language model makes while it answers a prompt.

    python examples/capture_attention.py calls                    # a tiny Llama with random weights
    python examples/capture_attention.py calls HuggingFaceTB/SmolLM2-135M-Instruct
    python -m runner kernel=fmha inputs=calls -m                  # replay them

It needs `pip install transformers`.
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from runner import capture

PROMPT = "A GPU hides the latency of its memory by running other warps while one waits. " * 16
folder, *named = sys.argv[1:] or ["calls"]
device = "cuda" if torch.cuda.is_available() else "cpu"

if named:
    model = AutoModelForCausalLM.from_pretrained(named[0], dtype=torch.bfloat16)
    tokens = AutoTokenizer.from_pretrained(named[0])(PROMPT, return_tensors="pt").input_ids
else:
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=256, num_hidden_layers=3, **sizes))
    model, tokens = model.bfloat16(), torch.tensor([list(PROMPT[:100].encode())])
model, tokens = model.to(device).eval(), tokens.to(device)

# The prompt gives one distinct call, and the step that decodes the second new token gives another.
with capture(torch.nn.functional, "scaled_dot_product_attention", folder):
    model.generate(tokens, attention_mask=torch.ones_like(tokens), min_new_tokens=2, max_new_tokens=2, do_sample=False)
print(f"Captured. Replay with: python -m runner kernel=fmha inputs={folder} -m")
