# GPT-2 (124M) continues plain text, with DistilGPT-2 (82M) as its draft.
# On a CPU, --draft self does as well, with no second download.
model: openai-community/gpt2
draft: distilbert/distilgpt2
