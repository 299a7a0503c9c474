"""The command's last line: how fast it ran, by which path, and what it chose unasked."""

import time

from engine.console import counted
from engine.options.call import Call
from engine.outputs import Stats
from engine.runtime.config import EngineConfig


def summary(
    stats: Stats, call: Call, config: EngineConfig, start: float, seed: int, is_plain: bool
) -> str:
    """`is_plain` says that some prompts were text, and went to the model as they were."""
    rate = stats.generated_tokens / max(time.perf_counter() - start, 1e-9)
    parts = [f"{stats.generated_tokens} tokens, {rate:.1f} tokens/s"]
    if is_plain and call.command.chat is None and config.encoder.has_chat_template:
        parts.append("the model has a chat template, which only --chat applies")
    if taken := call.sampling.taken_from(config.target.sampling_defaults):
        settings = ", ".join(f"{name} {value:g}" for name, value in taken.items())
        parts.append(f"from the generation config: {settings}")
    if stats.drafted_tokens and (call.engine.has_draft or call.engine.draft_tokens != "auto"):
        share = stats.accepted_tokens / stats.drafted_tokens
        parts.append(f"{share:.0%} of {stats.drafted_tokens} drafted tokens accepted")
    elif stats.accepted_tokens:  # the default's misses cost little, and nobody asked about them
        parts.append(f"{counted(stats.accepted_tokens, 'token')} from drafts")
    if stats.reused_tokens:
        parts.append(f"{stats.reused_tokens} tokens from the prefix cache")
    if call.engine.quantize != "none":
        parts.append(f"quantize {call.engine.quantize}")
    for each in reversed(config.checkpoints):
        if each.widened_types:
            whose = "" if each is config.target else "the draft's "
            parts.append(f"{whose}{', '.join(each.widened_types)} weights widened")
    if call.engine.is_lossy:
        parts.append("verify candidates (lossy)")
    parts += [f"seed {seed}", f"model {stats.model_backend}", f"sampler {stats.sampler_backend}"]
    if stats.illegal_ids:
        parts.append(f"{stats.illegal_ids} illegal ids stopped")
    return " | ".join(parts)
