# SmolLM2 360M answers as a chat model, with the 135M one as its draft.
# --draft auto does without that download. For large batches on a CPU, try --quantize int8.
model: HuggingFaceTB/SmolLM2-360M-Instruct
draft: HuggingFaceTB/SmolLM2-135M-Instruct
chat: true
