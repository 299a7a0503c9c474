# GPT-2 (124M) continues plain text, with DistilGPT-2 (82M) as its draft.
model: openai-community/gpt2
draft: distilbert/distilgpt2
