"""Transformers' own `generate`."""

from typing import Any
from weakref import WeakValueDictionary

import torch
import transformers

from bench.engine.job import TEMPERATURE, TOP_P, Answer, Generate, Job

# Those in use, so that the judge of a race and its float32 contender take the memory of one.
_LOADED: WeakValueDictionary[tuple[str, str], Any] = WeakValueDictionary()


def network(model: str, dtype: str) -> Any:
    if (loaded := _LOADED.get((model, dtype))) is not None:
        return loaded
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    loaded = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=getattr(torch, dtype))
    # The checkpoint's own would bring end tokens, and sampling settings of its choice.
    loaded.generation_config = transformers.GenerationConfig(pad_token_id=0)
    _LOADED[model, dtype] = loaded
    return loaded.eval()


def load(model: str, threads: int, dtype: str, assistant: str | None = None) -> Generate:
    torch.set_num_threads(threads)
    target = network(model, dtype)
    helper = network(assistant, dtype) if assistant else None

    def generate(job: Job) -> Answer:
        width = max(map(len, job.prompts))
        ids = torch.tensor([[-1] * (width - len(prompt)) + prompt for prompt in job.prompts])
        sampling = {"temperature": TEMPERATURE, "top_p": TOP_P, "top_k": 0}
        torch.manual_seed(job.seed)
        with torch.inference_mode():
            output = target.generate(
                ids.clamp(min=0),
                attention_mask=(ids >= 0).long(),
                max_new_tokens=job.new_tokens,
                do_sample=not job.greedy,
                assistant_model=helper,
                **({} if job.greedy else sampling),
            )
        return Answer(output[:, width:].tolist())

    return generate
