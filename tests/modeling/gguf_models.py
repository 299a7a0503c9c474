"""The tiny models that llama.cpp's converter has made into the files in gguf_files/.

    python -m tests.modeling.gguf_models PATH/TO/llama.cpp

makes those again. Weights come from a hash, and not from torch's generator, so any release builds
the same. A matrix has only three values, which Q8_0 and MXFP4 keep exactly.
"""

import copy
import hashlib
import runpy
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import gguf
import numpy as np
import torch
from safetensors.torch import load_file, save_file
from tokenizers.models import BPE

from tests import families, heads, tiny
from tests.families import FULL, SLIDING

FOLDER = Path(__file__).parent / "gguf_files"
SIZES = {"vocab_size": 40, "intermediate_size": 32}
Q8_0_VALUE, MXFP4_VALUE = 127 / 1024, 1 / 8

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 64, "rope_theta": 500.0}
YARN = families.YARN | {"rope_theta": 900.0}
# GGUF has no key for this scale, or for which of Gemma 3's layers slide.
GEMMA = {"query_pre_attn_scalar": 8}
EXPERTS = {"num_experts": 3, "moe_intermediate_size": 32}
DELTA_NET = {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_key_head_dim": 4}


class Case(NamedTuple):
    family: str  # a name in tests.families, or else a model_type
    changes: dict
    flags: tuple[str, ...] = ()  # the converter's


CASES = {
    "llama": Case("llama", {"vocab_size": tiny.VOCAB_SIZE + 1, "tie_word_embeddings": True}),
    "llama_split": Case("llama", {}, ("--split-max-tensors", "8")),
    "llama3": Case("llama", {"rope_parameters": LLAMA3, "head_dim": 16}, ("--outtype", "bf16")),
    "llama_biased": Case("llama", {"attention_bias": True, "mlp_bias": True}, ("--fuse-qkv",)),
    "mistral": Case("mistral", {"sliding_window": None}, ("--outtype", "f16")),
    "qwen2": Case("qwen2", {"rope_parameters": YARN | {"attention_factor": 1.1}}),
    "qwen3": Case("qwen3", {"head_dim": 16}),
    "gpt2": Case("gpt2", {"n_inner": 64, "n_ctx": 64, "max_position_embeddings": 64}),
    "gemma2": Case("gemma2", GEMMA),
    "gemma3": Case(
        "gemma3", GEMMA | {"num_hidden_layers": 6, "layer_types": [SLIDING] * 5 + [FULL]}
    ),
    "gemma4": Case("gemma4", {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 40}),
    "gemma4_moe": Case("gemma4_moe", EXPERTS),
    "phi3": Case("phi3", {}),
    "phi4_mini": Case("phi4_mini", {}),
    "smollm3": Case("smollm3", {"num_hidden_layers": 4, "no_rope_layers": [1, 1, 1, 0]}),
    "granite": Case("granite", {}),
    "olmo2": Case("olmo2", {}),
    "olmo3": Case("olmo3", {}),
    "ministral3": Case(
        "ministral3",
        {"rope_parameters": YARN | {"llama_4_scaling_beta": 0.3, "mscale": 1, "mscale_all_dim": 1}},
    ),
    "mixtral": Case("mixtral", {"num_local_experts": 3}),
    "qwen3_moe": Case("qwen3_moe", EXPERTS),
    "gpt_oss": Case("gpt_oss", {"intermediate_size": 32, "num_local_experts": 4}),
    "qwen3_5": Case("qwen3_5", DELTA_NET | {"linear_value_head_dim": 32}),
    "qwen3_5_moe": Case(
        "qwen3_5_moe",
        DELTA_NET | EXPERTS | {"linear_value_head_dim": 16, "shared_expert_intermediate_size": 32},
        ("--fuse-gate-up-exps",),
    ),
    "lfm2": Case("lfm2", {"intermediate_size": 48, "layer_types": ["conv", FULL]}),
}


def path(name):
    """Its file, or the first of its parts."""
    return min([*FOLDER.glob(f"{name}.gguf"), *FOLDER.glob(f"{name}-*.gguf")])


def edited(name, folder, changes):
    """A copy with these keys set, or removed for None. An array is another tensor."""
    reader, copied = gguf.GGUFReader(path(name)), folder / "edited.gguf"
    own = {key: x.contents() for key, x in reader.fields.items() if not key.startswith("GGUF.")}
    writer = gguf.GGUFWriter(copied, "")
    writer.kv_data[0].clear()
    for key, value in (own | changes).items():
        if isinstance(value, np.ndarray):
            writer.add_tensor(key, value)
        elif value not in (None, []):
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return copied


def model(name):
    family, changes, _ = CASES[name]
    model_type, settings = families.FAMILIES.get(family, (family, {}))
    return _from_hashes(tiny.model(model_type, **copy.deepcopy(SIZES | settings | changes)), family)


def mtp(name):
    return _from_hashes(heads.Mtp(model(name)), name)


@torch.no_grad()
def _from_hashes(network, family):
    for key, weight in sorted(network.state_dict().items()):
        data = hashlib.shake_128(key.encode()).digest(weight.numel())
        numbers = torch.tensor(list(data)).view(weight.shape)
        if weight.dim() > 1 and not key.endswith("bias"):
            is_mxfp4 = family == "gpt_oss" and ".experts." in key
            weight.copy_((numbers % 3 - 1) * (MXFP4_VALUE if is_mxfp4 else Q8_0_VALUE))
        elif key.endswith("A_log"):
            weight.copy_(numbers / -64)
        else:
            weight.copy_((numbers - 128) / 512 + (0 if key.endswith("bias") else 0.75))
    return network


def tokenizer():
    """llama.cpp needs at least one merge."""
    made = tiny.byte_tokenizer()
    made.backend_tokenizer.model = BPE(made.get_vocab() | {"Hi": tiny.VOCAB_SIZE}, [("H", "i")])
    return made


def _as_mxfp4(weights):
    """gpt-oss's experts as they are published: the code 2 is 1, and 10 is -1."""
    for key in [key for key in weights if key.endswith(("gate_up_proj", "down_proj"))]:
        values = weights.pop(key).mT.unflatten(2, (-1, 32))
        codes = (2 * (values != 0) + 8 * (values < 0)).to(torch.uint8)
        weights[f"{key}_blocks"] = (codes[..., 0::2] | codes[..., 1::2] << 4).contiguous()
        weights[f"{key}_scales"] = torch.full(codes.shape[:3], 127 - 3, dtype=torch.uint8)


def _save(name, folder):
    network = model(name)
    network.generation_config.update(do_sample=True, temperature=0.6, top_k=20, top_p=0.95)
    network.save_pretrained(folder, save_original_format=name != "qwen3_5_moe")
    tokenizer().save_pretrained(folder)
    weights = {key: x.clone() for key, x in load_file(folder / "model.safetensors").items()}
    if name == "gpt_oss":
        _as_mxfp4(weights)
        tiny.edit_config(folder, quantization_config={"quant_method": "mxfp4"})
    elif name == "qwen3_5":  # a little of the head that drafts tokens
        weights["mtp.layers.0.input_layernorm.weight"] = torch.zeros(32)
        weights["mtp.fc.weight"] = torch.zeros(32, 64)
    elif name == "qwen3_5_moe":
        weights |= mtp(name).weights()
    save_file(weights, folder / "model.safetensors")


def convert(llama_cpp):
    """Only `llama` has a tokenizer, which the converter must be told the kind of."""
    sys.path[:0] = [str(llama_cpp), str(llama_cpp / "gguf-py")]
    for module in [each for each in sys.modules if each.partition(".")[0] == "gguf"]:
        del sys.modules[module]  # the converter needs its own, which is newer than PyPI's
    from conversion.base import ModelBase, TextModel

    def without_tokenizer(self, vocab_only):
        ModelBase.prepare_metadata(self, vocab_only)
        self._set_vocab_none()

    for old in FOLDER.glob("*.gguf"):
        old.unlink()
    for name, case in CASES.items():
        change = ("get_vocab_base_pre", lambda *_: "gpt-2")
        if name != "llama":
            change = ("prepare_metadata", without_tokenizer)
        with tempfile.TemporaryDirectory() as temporary, patch.object(TextModel, *change):
            _save(name, folder := Path(temporary) / name)
            out = ["--outfile", str(FOLDER / f"{name}.gguf"), "--outtype", "q8_0", *case.flags]
            with patch.object(sys, "argv", ["convert", str(folder), *out]):
                runpy.run_path(str(llama_cpp / "convert_hf_to_gguf.py"), run_name="__main__")


if __name__ == "__main__":
    convert(Path(sys.argv[1]).resolve())
