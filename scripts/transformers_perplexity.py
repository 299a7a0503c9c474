"""Perplexity by Transformers alone, in the windows of `python -m engine.evaluate perplexity`."""

import argparse
import json
import math
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


@torch.inference_mode()
def perplexity(model: Any, token_ids: list[int], context: int, stride: int) -> dict[str, float]:
    ids = torch.tensor(token_ids)
    losses = torch.full((len(ids),), torch.nan, dtype=torch.float64)
    done = 1
    for start in range(0, len(ids), stride):
        # The next window cannot score its own first token.
        end = min(len(ids), max(start + context, start + stride + 1))
        logits = model(ids[None, start : end - 1], logits_to_keep=end - done).logits[0]
        losses[done:end] = torch.nn.functional.cross_entropy(
            logits, ids[done:end], reduction="none"
        )
        if (done := end) == len(ids):
            break
    return {"perplexity": math.exp(losses[1:].mean()), "tokens": len(ids) - 1}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path, help="a file in UTF-8")
    given = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(given.model, dtype=torch.float32)
    text, context = given.text.read_text("utf-8"), model.config.max_position_embeddings
    tokenizer = AutoTokenizer.from_pretrained(given.model)
    token_ids = tokenizer.encode(text, add_special_tokens=False, verbose=False)
    print(json.dumps(perplexity(model, token_ids, context, context // 2)))


if __name__ == "__main__":
    main()
