"""A file of every type gives the same bits in any batch, with any draft and with either cache."""

import itertools

import gguf
import pytest
import torch

from tests import command, tiny
from tests.blocks import random_blocks
from tests.exact import threads
from tests.runtime.test_exact import PARAMS, PROMPTS, numbers

TYPES = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS"]
TYPES += ["MXFP4", "Q3_K"]
WIDTH = 256


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    """No two neighbouring matrices have one type."""
    torch.manual_seed(0)
    writer = gguf.GGUFWriter(path := tmp_path_factory.mktemp("mixed") / "mixed.gguf", "llama")
    writer.add_block_count(2)
    writer.add_context_length(1024)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(WIDTH)
    writer.add_head_count(4)
    writer.add_layer_norm_rms_eps(1e-5)
    parts = "attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"
    names = ["token_embd", *(f"blk.{n}.{part}" for n in range(2) for part in parts), "output"]
    for name, kind in zip(names, itertools.cycle(TYPES)):
        blocks = random_blocks(kind, WIDTH if "blk" in name else tiny.VOCAB_SIZE, WIDTH).flatten(1)
        writer.add_tensor(
            f"{name}.weight", blocks.numpy(), raw_dtype=gguf.GGMLQuantizationType[kind]
        )
    for name in ("output", *(f"blk.{n}.{part}" for n in range(2) for part in ("attn", "ffn"))):
        writer.add_tensor(f"{name}_norm.weight", torch.full([WIDTH], 0.1).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(path)


@pytest.mark.parametrize("cache", ["float16", "float32"])
def test_alone_in_a_batch_and_with_a_draft(file, cache):
    with threads(1):
        alone = tiny.load(file, kv_cache_dtype=cache, prefix_cache=False, max_batch_size=1)
        expected = numbers(alone.generate(PROMPTS, PARAMS))
    for draft in ("none", "ngram", "self"):
        llm = tiny.load(
            file, kv_cache_dtype=cache, draft=draft, draft_quantize="int4", draft_tokens=4
        )
        with threads(2):
            assert numbers(llm.generate(PROMPTS, PARAMS)) == expected
        assert (llm.stats.accepted_tokens > 0) == (draft != "none")


def test_the_summary_names_only_the_type_that_has_no_kernel(file, capfd, tmp_path):
    (rows := tmp_path / "in.jsonl").write_text('{"prompt_token_ids": [5, 6]}')
    run = command.run(capfd, "--model", file, "--device", "cpu", "--input", rows, "--max-tokens", 1)
    assert (run.status, "| Q3_K weights widened |" in run.err) == (0, True)
