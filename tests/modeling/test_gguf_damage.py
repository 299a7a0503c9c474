"""A GGUF file that is damaged, or is not a model of ours, is refused with its cause."""

import random
import shutil
import struct
import tracemalloc

import numpy as np
import pytest

from engine.errors import InputError
from engine.modeling.gguf.files import model_files
from engine.modeling.gguf.header import read_header
from engine.modeling.gguf.model import GgufModel
from tests.modeling.gguf_models import FOLDER, edited, path

MOST_MEMORY = 20 << 20
HUGE = 1 << 60


def opened(file):
    return GgufModel(model_files(str(file), None).paths)


def assert_refused(file, cause):
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=cause):
            opened(file)
        assert tracemalloc.get_traced_memory()[1] < MOST_MEMORY
    finally:
        tracemalloc.stop()


@pytest.fixture(scope="module", autouse=True)
def _imports():
    """They would count as a refusal's memory."""
    for name in ("llama", "mixtral", "gemma2", "qwen3_5", "gemma4", "phi4_mini"):
        opened(path(name))


def u32(number):
    return struct.pack("<I", number)


def u64(number):
    return struct.pack("<Q", number)


# After a key come its type and value; after an array's, its elements' type and count too. After a
# tensor's name come its rank, shape, type and offset.
@pytest.mark.parametrize(
    ("after", "skipped", "written", "cause"),
    [
        (b"", 0, b"ggjt", "a.gguf is not a GGUF file: it starts with b'ggjt'"),
        (b"", 0, b"version https://git-lfs", "a.gguf is a Git LFS pointer"),
        (b"GGUF", 0, struct.pack(">I", 3), "big-endian"),
        (b"GGUF", 0, u32(1), "GGUF version 1,"),
        (b"GGUF", 0, u32(4), "GGUF version 4,"),
        (b"GGUF", 4, u64(HUGE), "claims .* tensors"),
        (b"GGUF", 4, u64(500), "damaged"),
        (b"GGUF", 12, u64(HUGE), "claims .* keys"),
        (b"GGUF", 20, u64(HUGE), "the name of key 1 ends at byte"),
        (b"GGUF", 28, b"\xff", "the name of key 1 is"),
        (b"general.architecture", 0, u32(13), "general.architecture has the unknown type 13"),
        (b"general.architecture", 4, u64(1 << 30), "general.architecture ends at byte"),
        (b"ggml.tokens", 4, u32(9), "an array of arrays"),
        (b"ggml.tokens", 8, u64(1 << 28), "ggml.tokens claims 268,435,456 values"),
        (b"ggml.tokens", 16, u64(1 << 30), "ggml.tokens ends at byte"),
        (b"ggml.token_type", 8, u64(HUGE), "token_type claims"),
        (b"token_embd.weight", 0, u32(1 << 31), "claims .* dimensions"),
        (b"token_embd.weight", 4, u64(33), "cannot be Q8_0 of the shape"),
        (b"token_embd.weight", 12, u64(0), "cannot be Q8_0 of the shape"),
        (b"token_embd.weight", 12, u64(HUGE), "has the offset"),
        (b"token_embd.weight", 20, u32(99), "token_embd.weight has the type 99"),
        (b"token_embd.weight", 20, u32(26), "token_embd.weight has the type I32"),
        (b"token_embd.weight", 24, u64(HUGE), "token_embd.weight has the offset"),
        (b"blk.0.attn_q.weight", 24, u64(0), "attn_q.weight has the offset 0"),
        (b"output_norm.weight", 4, u64(HUGE), "its tensors end at byte"),
        (b"blk.1.attn_", 0, b"x", "it has no tensor blk.1.attn_"),
        (b"blk.1.attn_q.weight", -15, b"0", "has the tensor blk.0.attn_q.weight twice"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_damaged_header_is_refused(tmp_path, after, skipped, written, cause):
    data = path("llama").read_bytes()
    with open(shutil.copy(path("llama"), tmp_path / "a.gguf"), "r+b") as file:
        file.seek(data.index(after) + len(after) + skipped)
        file.write(written)
        file.truncate(2 << 30)  # a hole, in which a damaged length would fit
    assert_refused(tmp_path / "a.gguf", cause)


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("mistral", {"general.type": "adapter"}, "GGUF LoRA"),
        ("mistral", {"general.architecture": "clip"}, "mmproj"),
        ("mistral", {"general.architecture": "mamba"}, "unsupported architecture 'mamba'"),
        ("mistral", {"general.architecture": None}, "no key general.architecture"),
        ("mistral", {"llama.attention.causal": False}, "not causal"),
        ("mistral", {"general.alignment": 0}, "general.alignment is 0"),
        ("mistral", {"llama.block_count": 1 << 30}, "block_count must be from 1 to 512"),
        ("mistral", {"llama.block_count": 3}, "no tensor blk.2"),
        ("mistral", {"llama.block_count": 1}, "tensor blk.1.* has no place"),
        ("mistral", {"llama.block_count": "two"}, "block_count must be .*, not 'two'"),
        ("mistral", {"llama.context_length": None}, "no key llama.context_length"),
        ("gemma2", {"gemma2.embedding_length": 33}, "no config of a gemma2|has the shape"),
        ("mistral", {"llama.attention.head_count": 0}, "head_count must be"),
        ("mistral", {"llama.attention.head_count_kv": [2]}, "for each of its 2 layers"),
        ("mistral", {"llama.attention.key_length": 1 << 30}, "key_length must be"),
        ("mistral", {"llama.feed_forward_length": 1 << 19}, r"ffn_gate.weight has the shape \(32,"),
        ("mistral", {"llama.rope.freq_base": float("nan")}, "freq_base must be a positive"),
        ("mistral", {"llama.rope.scaling.type": "other"}, "no definition computes"),
        ("mistral", {"llama.rope.dimension_count": 4}, "no definition computes"),
        ("mistral", {"llama.rope.scaling.type": "longrope"}, "no tensor rope_factors_short"),
        ("mistral", {"blk.0.attn_q.scale": np.ones(1, "f4")}, "attn_q.scale, for which"),
        ("mistral", {"rope_freqs.weight": np.zeros(4, "f4")}, "not 4 positive numbers"),
        ("mixtral", {"llama.expert_count": 1 << 30}, "expert_count must be"),
        ("mixtral", {"llama.expert_count": 60_000}, "expert_count must be 3"),
        ("mixtral", {"llama.expert_used_count": 4}, "chooses 4 of its 3 experts"),
        ("qwen3_5", {"qwen35.nextn_predict_layers": 3}, "nextn_predict_layers must be"),
        ("qwen3_5", {"qwen35.ssm.inner_size": 1 << 19}, "has the shape"),
        ("gemma4", {"gemma4.attention.head_count_kv": [0, 2] * 2}, "layer 0 has no key heads"),
        ("gemma4", {"gemma4.attention.shared_kv_layers": 3}, "no definition computes"),
    ],
)
def test_keys_that_make_no_model_of_ours_are_refused(tmp_path, name, changes, cause):
    assert_refused(edited(name, tmp_path, changes), cause)


def test_a_file_cut_anywhere_is_refused(tmp_path):
    data, file = path("llama").read_bytes(), tmp_path / "a.gguf"
    for size in (*range(4, 80), *range(80, len(data), 499), len(data) - 1):
        file.write_bytes(data[:size])
        with pytest.raises(InputError, match=rf"a.gguf is truncated.* the file has {size:,}$"):
            opened(file)
    file.write_bytes(data)
    model = opened(file)
    file.write_bytes(b"")
    assert_refused(file, "it is empty")
    with pytest.raises(InputError, match="cut short"):
        model.fetch_weights()["model.norm.weight"].read()


def test_a_split_model_needs_each_of_its_own_parts(tmp_path):
    first, second, third = (shutil.copy(x, tmp_path) for x in sorted(FOLDER.glob("llama_split*")))
    assert_refused(shutil.copy(first, tmp_path / "a.gguf"), "split.count 3, but its name")
    shutil.move(third, second)
    assert_refused(first, "its part llama_split-00003-of-00003.gguf is missing")
    shutil.copy(second, third)
    assert_refused(first, "00002-of-00003.gguf has split.no 2")


@pytest.mark.parametrize("name", ["llama", "gemma4_moe", "qwen3_5_moe", "phi4_mini", "gpt_oss"])
def test_random_damage_is_refused_or_harmless(tmp_path, name, rounds=40):
    """No other exception may come of it, from the header to the last weight."""
    data, file, rng = path(name).read_bytes(), tmp_path / "a.gguf", random.Random(name)
    metadata, tensors = read_header(path(name))
    names = [*metadata] * 3 + [*tensors]
    ends = [data.index(u64(len(each)) + each.encode()) + 8 + len(each) for each in names]
    for _ in range(rounds):
        at = rng.choice(ends) + rng.choice([4, 4, 4, 0, rng.randrange(-9, 33)])
        number = rng.choice([0, 1, 3, rng.randrange(99), 1 << rng.randrange(32), (1 << 32) - 1])
        file.write_bytes(data[:at] + u32(number) + data[at + 4 :])
        try:
            model = opened(file)
        except InputError:
            continue
        for weight in model.fetch_weights().values():
            assert weight.read().shape == weight.shape


def test_a_download_that_left_its_end_as_zeros_is_refused(tmp_path):
    whole = path("qwen3").read_bytes()
    (file := tmp_path / "a.gguf").write_bytes(whole[: len(whole) // 2].ljust(len(whole), b"\0"))
    assert_refused(file, r"a\.gguf is unfinished or damaged: its tensor .* is all zeros")
