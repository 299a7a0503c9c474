"""Checkpoints that give a set reply to one chat, and tokenizers with the markers of real models."""

import torch

from tests import tiny

CHAT = [{"role": "user", "content": "Hi"}]
TURNS = "{% for m in messages %}{{ m.role }}\n{{ m.content }}</s>{% endfor %}"
TURNS += "{% if tools %}{{ tools | length }}{% endif %}"
OPENING = "{% if add_generation_prompt %}assistant\n{{ prefill }}{% endif %}"
CHANNELS = ["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|constrain|>"]
_POSITIONS = 320


def tokenizer(words=(), specials=(), template=TURNS + OPENING):
    made = tiny.byte_tokenizer()
    made.add_tokens(list(words))
    made.add_tokens(list(specials), special_tokens=True)
    made.chat_template = template
    return made


def thinker():
    """As Qwen3's, whose markers are tokens that are not special."""
    return tokenizer(["<think>", "</think>"])


@torch.no_grad()
def save(folder, reply, made, **how):
    """Its logits follow the position alone: `reply` after the prompt of CHAT, and then END."""
    prompt = made.apply_chat_template(CHAT, add_generation_prompt=True, tokenize=False, **how)
    start = len(made.encode(prompt, add_special_tokens=False)) - 1
    sizes = {"hidden_size": _POSITIONS, "max_position_embeddings": _POSITIONS, "n_inner": 16}
    network = tiny.model(
        "gpt2", vocab_size=len(made), num_hidden_layers=1, tie_word_embeddings=False, **sizes
    )
    for weight in network.parameters():
        weight.zero_()
    network.transformer.wpe.weight.copy_(torch.eye(_POSITIONS))
    network.transformer.ln_f.weight.fill_(1)
    script = [tiny.END] * start + made.encode(reply, add_special_tokens=False)
    script += [tiny.END] * (_POSITIONS - len(script))
    network.lm_head.weight[script, range(_POSITIONS)] = 3.0
    return tiny.save(network, folder, made)


def load(folder, reply, made, **how):
    return tiny.load(save(folder, reply, made, **how))
