"""The sampling settings that the suites share, by the names that their tables show."""

from engine.sampling import SamplingParams

PLAIN = SamplingParams()
TOP_P = SamplingParams(temperature=0.8, top_p=0.95)
TOP_K = SamplingParams(temperature=0.8, top_k=50, top_p=0.9)
PENALTIES = SamplingParams(repetition_penalty=1.1, frequency_penalty=0.1, presence_penalty=0.1)

COMMON = {
    "T 1": [PLAIN],
    "T 0.8, top_p 0.95": [TOP_P],
    "T 0.8, top_k 50, top_p 0.9": [TOP_K],
    "T 1, top_p 0.5": [SamplingParams(top_p=0.5)],
}
WITH_HISTORY = {
    "T 1, penalties": [PENALTIES],
    "mixed rows": [
        PLAIN,
        TOP_P,
        TOP_K,
        PENALTIES,
        SamplingParams(temperature=0),
        SamplingParams(min_p=0.05),
    ],
}
HARD = {
    "T 1": PLAIN,
    "T 100": SamplingParams(temperature=100),
    "T 0.8, top_p 0.95": TOP_P,
    "top_p 0.001": SamplingParams(top_p=0.001),
    "T 0.8, top_k 50, top_p 0.9": TOP_K,
    "top_k 100,000": SamplingParams(top_k=100_000),
    "top_k 100,000, top_p 0.001": SamplingParams(top_k=100_000, top_p=0.001),
}
