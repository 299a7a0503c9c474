"""Every launch of a real model compiles for real chips, with no GPU at hand."""

import itertools
import re
from types import SimpleNamespace

import pytest
import torch
import triton
from transformers import AutoConfig
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from engine.modeling.architectures import graph_of
from engine.modeling.backends.base import LoadConfig
from engine.modeling.backends.cuda import backend, distinct
from engine.modeling.cache_spec import CacheSize
from engine.modeling.forward_batch import STEP_SIZES, ForwardBatch, SequenceChunk, StateSpan
from engine.modeling.weights.weight import Weight
from tests import fake_gpu
from tests.fake_gpu.tensors import GPU, plain_torch

SHARED_KIB = {80: 163, 86: 99, 90: 227, 100: 227, 120: 99}  # that a thread block may take
LLAMA = {"model_type": "llama", "vocab_size": 128_256, "num_key_value_heads": 8}
MODELS = {
    "8B": LLAMA | {"hidden_size": 4096, "intermediate_size": 14_336},
    "1B": LLAMA | {"hidden_size": 2048, "intermediate_size": 8192},
    "qwen2": {"model_type": "qwen2", "hidden_size": 3584, "intermediate_size": 18_944}
    | {"num_attention_heads": 28, "num_key_value_heads": 4},
    "qwen3": {"model_type": "qwen3", "num_key_value_heads": 8, "intermediate_size": 12_288},
    "mistral": {"model_type": "mistral"},
    "gpt2": {"model_type": "gpt2"},
    "gemma2": {"model_type": "gemma2"},
    "gemma4": {"model_type": "gemma4_text", "num_key_value_heads": 1, "num_kv_shared_layers": 12}
    | {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8}
    | {"moe_intermediate_size": 704, "final_logit_softcapping": 30.0},
    "gpt_oss": {"model_type": "gpt_oss", "num_hidden_layers": 4, "num_local_experts": 32},
    "lfm2": {"model_type": "lfm2", "full_attn_idxs": [2, 5]},
    "ministral3": {"model_type": "ministral3"},
    "olmo2": {"model_type": "olmo2"},
    "phi3": {"model_type": "phi3", "partial_rotary_factor": 0.75},
    "qwen3_5": {"model_type": "qwen3_5_moe_text", "num_hidden_layers": 4},
}
USUAL = [(80, "qwen3_5", "bfloat16"), (90, "8B", "bfloat16")]
OTHERS = [x for x in itertools.product((80, 90), MODELS, ["bfloat16"]) if x not in USUAL]
OTHERS += [(chip, model, "float32") for chip in (80, 90) for model in ("8B", "gpt2")]
OTHERS += [(90, "1B", "float16"), *((chip, "8B", "bfloat16") for chip in (86, 100, 120))]
OTHERS += [(chip, model, "bfloat16") for chip in (86, 120) for model in ("gemma4", "qwen3_5")]
OTHERS += [(90, model, "float32") for model in ("gemma4", "qwen3_5")]
# Chunks, the tokens of each, and those of them that get logits.
BATCHES = [(1, 1, 1), (3, 7, 0), (5, 999, 1), (17, 301, 2), (9, 555, 99)]


@pytest.fixture
def compiled(chip, monkeypatch, capsys, tmp_path):
    """From here on a launch is compiled and not run. Each new kernel joins this, with its log."""
    kernels, run = {}, JITFunction.run

    def compiling(function, *arguments, grid, warmup, **options):
        with plain_torch():
            kernel = run(function, *arguments, grid=grid, warmup=True, **options)
        kernels.setdefault(kernel, capsys.readouterr().out)

    # Compiling asks a driver only for its target. Triton keeps its kernels by device.
    driver = SimpleNamespace(get_current_target=lambda: GPUTarget("cuda", chip, 32))
    driver.get_current_device = driver.get_current_stream = lambda *_: str(tmp_path)
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(JITFunction, "run", compiling)
    monkeypatch.setenv("TRITON_DUMP_PTXAS_LOG", "1")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    properties = vars(fake_gpu.H100) | {"major": chip // 10, "minor": chip % 10}
    properties["shared_memory_per_block_optin"] = SHARED_KIB[chip] * 1024
    with fake_gpu.installed(SimpleNamespace(**properties)) as gpu:
        gpu.fresh_byte = None  # with no copies either, gigabytes of weights take no memory
        monkeypatch.setattr(torch.Tensor, "copy_", lambda tensor, _: tensor)
        yield kernels


@pytest.mark.parametrize(
    ("chip", "model", "dtype"),
    [*USUAL, *(pytest.param(*each, marks=pytest.mark.exhaustive) for each in OTHERS)],
)
def test_every_kernel_compiles_at_load_and_fits_the_chip(compiled, monkeypatch, chip, model, dtype):
    graph, _ = distinct.distinct_layers(graph_of(AutoConfig.for_model(**MODELS[model])))
    weights = {x: Weight.of(torch.zeros(()).expand(y.shape)) for x, y in graph.weights.items()}
    monkeypatch.setattr(backend, "open_weights", lambda *_: (weights, None))
    load = LoadConfig(GPU, step_size=STEP_SIZES["large cuda" if SHARED_KIB[chip] > 99 else "cuda"])
    cuda = backend.CudaBackend(graph, load, getattr(torch, dtype), 1024)
    spec = graph.cache_spec
    size = CacheSize(64, 64 * bool(spec.window), 2 * spec.has_state, lookahead=4)
    cache, (program, _) = cuda.kv_cache(size), cuda.load(SimpleNamespace(fetch_weights=list), None)
    forward, logprob_table = cuda.start(program, cache, cuda.vocab_size)

    at_load = len(compiled)
    for chunks, tokens, sampled in BATCHES:
        chunk = SequenceChunk([0] * tokens, 0, range(64), sampled)
        chunk.window_blocks = range(size.window_blocks)
        chunk.state = StateSpan(1, 0, tokens) if spec.has_state else None
        batch = ForwardBatch.of([chunk] * chunks, 1, GPU)
        logprob_table(forward(batch, cache), batch.positions, batch.token_ids, sampled)
    assert len(compiled) == at_load

    for kernel, log in compiled.items():
        which = f"{kernel.name} with {[*kernel.src.constants.values()]}"
        assert " 0 bytes spill stores" in log, which
        assert kernel.metadata.shared <= SHARED_KIB[chip] * 1024, which
    for name in ("linear", "attend"):  # another family of instructions might round in another way
        texts = [kernel.asm["ptx"] for kernel in compiled if kernel.name == name]
        families = [{*re.findall(r"\b(?:wgmma\.mma|mma\.sync|tcgen05\.mma)", x)} for x in texts]
        assert len(texts) > 1 and families == families[:1] * len(texts)
        assert bool(families[0]) == (dtype != "float32")
