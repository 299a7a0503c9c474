"""The inputs: logits of several kinds, and histories for the penalties."""

import torch
import transformers
from torch import Tensor

HISTORY_LENGTH = 1000
FALLBACK_MODEL = "openai-community/gpt2"
# Prose, code and sums, since a model is far surer of its next token in some than in others.
TEXT = """\
The ferry left at six, before the bakery had opened, so Ines ate yesterday's bread on the upper deck
and watched the harbour shrink. "Is it always this calm?" she asked. The deckhand laughed, and told
her to ask again once they had passed the lighthouse.

Tides rise and fall twice a day because the Moon pulls harder on the near side of the Earth than on
the far side. When the Sun and the Moon line up, their effects add, and the range is at its largest.

def high_tides(heights):
    peaks = []
    for i in range(1, len(heights) - 1):
        if heights[i - 1] < heights[i] > heights[i + 1]:
            peaks.append(i)
    return peaks

Question: A boat covers 18 miles in 90 minutes. How far does it go in four hours?
Answer: It makes 12 miles an hour, so in four hours it goes 4 * 12 = 48 miles.
"""


def zipf(rows: int, vocab_size: int) -> Tensor:
    """Probabilities fall as rank ** -1.3, and each row scatters the ranks in its own way."""
    generator = torch.Generator().manual_seed(0)
    ranks = torch.stack([torch.randperm(vocab_size, generator=generator) for _ in range(rows)])
    return ranks.float().log1p_().mul_(-1.3)


def gaussian(rows: int, vocab_size: int) -> Tensor:
    """Far flatter than a model's: top_p keeps much of the vocabulary."""
    return torch.randn(rows, vocab_size, generator=torch.Generator().manual_seed(0))


def real(model_name: str, rows: int) -> tuple[str, Tensor]:
    """The name of the model that was used, and its logits at evenly spaced places in TEXT."""
    try:
        return model_name, _model_logits(model_name, rows)
    except OSError:
        print(f"{model_name} could not be loaded, so the real logits are {FALLBACK_MODEL}'s.\n")
        return FALLBACK_MODEL, _model_logits(FALLBACK_MODEL, rows)


@torch.no_grad()
def _model_logits(name: str, rows: int) -> Tensor:
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ids = transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids
    logits: Tensor = model(ids[:, : model.config.max_position_embeddings]).logits[0]
    # With no context a row is unusually flat, so the first few tokens count as the prompt.
    return logits[torch.linspace(8, len(logits) - 1, rows).long()]


def histories(logits: Tensor) -> Tensor:
    """Ids for each row, drawn by Zipf's law over its own ranking: the likeliest repeat, as in text.

    The exponent is a little flatter than text's, so that they touch over a quarter of the 64-token
    blocks in a row of 151,936.
    """
    weights = torch.arange(1.0, logits.shape[1] + 1).pow(-0.9).expand(logits.shape)
    generator = torch.Generator().manual_seed(0)
    ranks = torch.multinomial(weights, HISTORY_LENGTH, replacement=True, generator=generator)
    return logits.argsort(dim=1, descending=True).gather(1, ranks)
