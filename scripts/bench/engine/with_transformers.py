"""Transformers' own `generate`."""

from dataclasses import dataclass
from typing import Any

import torch
import transformers

from bench.engine.job import TEMPERATURE, TOP_P, Answer, Generate, Job


def network(model: str, dtype: str) -> Any:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    loaded = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=getattr(torch, dtype))
    # The checkpoint's own would bring end tokens, and sampling settings of its choice.
    loaded.generation_config = transformers.GenerationConfig(pad_token_id=0)
    return loaded.eval()


def load(model: str, threads: int, dtype: str, assistant: str | None = None) -> Generate:
    torch.set_num_threads(threads)
    return Generator(network(model, dtype), network(assistant, dtype) if assistant else None)


@dataclass(frozen=True)
class Generator:
    target: Any
    helper: Any

    def __call__(self, job: Job) -> Answer:
        width = max(map(len, job.prompts))
        ids = torch.tensor([[-1] * (width - len(prompt)) + prompt for prompt in job.prompts])
        sampling = {"temperature": TEMPERATURE, "top_p": TOP_P, "top_k": 0}
        torch.manual_seed(job.seed)
        with torch.inference_mode():
            output = self.target.generate(
                ids.clamp(min=0),
                attention_mask=(ids >= 0).long(),
                max_new_tokens=job.new_tokens,
                do_sample=not job.greedy,
                assistant_model=self.helper,
                **({} if job.greedy else sampling),
            )
        return Answer(output[:, width:].tolist())
