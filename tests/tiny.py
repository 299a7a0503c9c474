"""Tiny checkpoints with random weights, and ways to look into an engine."""

import json

import torch
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from engine import LLM
from engine.modeling.cache_spec import AttentionLayer, AttentionParams, CacheSpec

GPT2 = "openai-community/gpt2"
DISTILGPT2 = "distilbert/distilgpt2"

EAGER = {"attn_implementation": "eager", "experts_implementation": "eager"}
BOS, END, TURN = 0, 1, 2
VOCAB_SIZE = 259  # the three above, and a token for each byte
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{% if message.role == 'nobody' %}{{ raise_exception('no such role') }}{% endif %}"
    "{{ message.role }}: {{ message.content }}<turn>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def model(model_type="llama", **changes):
    sizes = {
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "max_position_embeddings": 1024,
        "initializer_range": 0.3,  # large, so that attention matters and the logits are peaked
        "bos_token_id": BOS,
        "eos_token_id": END,
        "pad_token_id": None,
    }
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **sizes | changes)
    return AutoModelForCausalLM.from_config(config, **EAGER).eval()


@torch.no_grad()
def blurred(network, amount=0.03):
    for weight in network.parameters():
        weight += amount * torch.randn_like(weight)
    return network


@torch.no_grad()
def constant(logits, **changes):
    """A model that gives these logits after any tokens."""
    network = model("gpt2", vocab_size=len(logits), tie_word_embeddings=False, **changes)
    network.transformer.ln_f.weight.zero_()
    network.transformer.ln_f.bias.zero_()[0] = 1
    network.lm_head.weight.zero_()[:, 0] = torch.as_tensor(logits)
    return network


@torch.no_grad()
def with_nan_embedding(network, token_id):
    network.get_input_embeddings().weight[token_id] = torch.nan
    return network


def byte_tokenizer():
    names = ["<s>", "</s>", "<turn>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({name: number for number, name in enumerate(names)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    return _with_specials(core)


def sentencepiece_tokenizer():
    """As Llama 2's: a space is part of a word, the first is dropped, and bytes fill the gaps."""
    names = ["<s>", "</s>", "<turn>", "▁", "a", "b", "▁a", "▁b"]
    names += [f"<0x{byte:02X}>" for byte in range(256)]
    vocab = {name: number for number, name in enumerate(names)}
    core = Tokenizer(models.BPE(vocab, [("▁", "a"), ("▁", "b")], byte_fallback=True))
    core.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    core.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", left=1),
        ]
    )
    return _with_specials(core)


def _with_specials(core):
    core.add_special_tokens(["<s>", "</s>", "<turn>"])
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=CHAT_TEMPLATE
    )


def save(network, folder, tokenizer=None):
    network.save_pretrained(folder)
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
    return str(folder)


def edit_config(folder, name="config.json", **changes):
    path = folder / name
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def load(folder, draft="none", **options):
    """The default's steps follow the clock, so a test must ask for it."""
    return LLM(folder, device="cpu", draft=draft, **options)


def with_perfect_draft(folder, **options):
    return load(folder, draft=folder, draft_quantize="none", **options)


def cache_spec(*shapes, window=None):
    return CacheSpec([AttentionLayer(shape, 1, AttentionParams(1, window)) for shape in shapes])


def ids(results):
    return [output.token_ids for result in results for output in result.outputs]


def essence(results):
    """All of each result that neither a batch nor a draft may change, but for rounding."""
    return [
        (result.error, each.text, each.token_ids, each.finish_reason, each.stop_reason)
        for result in results
        for each in result.outputs
    ]


def runner_of(llm, role="target"):
    decoder = llm._engine.loop.decode_step
    return decoder.target if role == "target" else decoder.drafter.model._runner


def after_each_pass(llm, hook, role="target"):
    """From now on, calls hook(layout) when that model's network has run."""
    runner = runner_of(llm, role)
    network = runner.model

    def watched(batch, cache):
        logits = network(batch, cache)
        hook(batch)
        return logits

    runner.model = watched


def embedded(llm, role="target"):
    """A list that from now on gains the ids of each of that model's forward passes."""
    calls = []
    after_each_pass(llm, lambda batch: calls.append(batch.token_ids.tolist()), role)
    return calls
