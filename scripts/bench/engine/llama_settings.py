"""The settings of llama.cpp that change its speed on a CPU."""

from typing import NamedTuple

from bench.engine.job import Job

LONG_CONTEXT = 2048


class Setting(NamedTuple):
    """The defaults are llama.cpp's own."""

    flash_attention: bool = True
    cache: str = "F16"
    ubatch: int = 512  # tokens that go through the model together
    unified: bool = False  # one cache for all sequences

    def __str__(self) -> str:
        parts = [f"flash attention {'on' if self.flash_attention else 'off'}"]
        parts += [f"{self.cache} cache", f"ubatch {self.ubatch}"] + ["unified"] * self.unified
        return ", ".join(parts)


def candidates(job: Job, every: bool) -> list[Setting]:
    """Those that can win this job, or `every` one: each costs a round."""
    settings = [Setting(), Setting(flash_attention=False)]
    if every:
        changes = [each._replace(cache="F32") for each in settings]
        changes += [each._replace(ubatch=size) for each in settings for size in (128, 2048)]
        settings += [*changes, Setting(cache="Q8_0")]  # which needs flash attention
    elif job.longest > LONG_CONTEXT:
        # Flash attention can win only the prompt here, which it reads faster with nothing to widen.
        settings = [Setting(cache="F32"), Setting(False), Setting(False, cache="F32")]
    if len(job.prompts) > 1:
        settings += [each._replace(unified=True) for each in (settings if every else settings[:1])]
    return settings
