"""Adapters as PEFT trains and saves them."""

import torch
from transformers import AutoModelForCausalLM

from tests import tiny


@torch.no_grad()
def tuned(base, folder, vocab_size=None, is_ia3=False, **settings):
    """PEFT's model, as training leaves it. Its adapter is saved in `folder`."""
    import peft  # here, since scripts/gpu-check collects the tests without it

    network = AutoModelForCausalLM.from_pretrained(base, **tiny.EAGER)
    if vocab_size:
        network.resize_token_embeddings(vocab_size, mean_resizing=False)
    lora = {"r": 4, "lora_alpha": 6, "task_type": "CAUSAL_LM"} | settings
    model = peft.get_peft_model(network, peft.IA3Config() if is_ia3 else peft.LoraConfig(**lora))
    for weight in model.parameters():
        if weight.requires_grad:
            weight += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder)
    return model.eval()
