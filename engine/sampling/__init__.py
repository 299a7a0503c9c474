"""The sampler. It works alone, inside any engine: importing it loads torch but not Transformers."""

from engine.options.sampling import SamplingParams
from engine.sampling.batch import SamplingBatch
from engine.sampling.candidates import top_p_candidates
from engine.sampling.output import Status
from engine.sampling.sampler import sample

__all__ = ["SamplingBatch", "SamplingParams", "Status", "sample", "top_p_candidates"]
