"""FP8 and MXFP4 checkpoints, against Transformers' own dequantizing."""

import random

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests import command, families, tiny

PROMPT = random.Random(0).choices(range(3, tiny.VOCAB_SIZE), k=20)
FP8 = {"quant_method": "fp8"}
# The config, the scales' suffix, and the rows and columns that share one. 0 is all.
FP8_FORMS = {
    "blocks": (FP8 | {"weight_block_size": [16, 16]}, "_scale_inv", (16, 16)),
    "tensor": (FP8 | {"activation_scheme": "static"}, "_scale", (0, 0)),
    "rows": ({"quant_method": "compressed-tensors", "format": "float-quantized"}, "_scale", (1, 0)),
}


def rewritten(network, folder, settings, change):
    """`change` takes the stored tensors, and leaves them as they are to be saved."""
    network.save_pretrained(folder, save_original_format=False)
    tiny.byte_tokenizer().save_pretrained(folder)
    tensors = {key: x.clone() for key, x in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")
    tiny.edit_config(folder, quantization_config=settings)
    return str(folder)


@torch.no_grad()
def in_fp8(network, folder, form):
    """The network takes the same values."""
    settings, suffix, sides = FP8_FORMS[form]

    def change(tensors):
        for name, weight in network.named_parameters():
            if "_proj" not in name:
                continue
            codes = (20 * weight).to(torch.float8_e4m3fn)
            rows, columns = (
                side or size for side, size in zip(sides, weight.shape[-2:], strict=True)
            )
            scales = (1 + torch.rand(weight[..., ::rows, ::columns].shape)) / 30
            each = scales.repeat_interleave(rows, -2).repeat_interleave(columns, -1)
            weight.copy_(
                (codes.float() * each[..., : weight.shape[-2], : weight.shape[-1]]).bfloat16()
            )
            tensors |= {
                name: codes,
                name + suffix: scales.squeeze() if form == "tensor" else scales,
            }
            tensors[
                name.replace(".weight", ".input_scale")
                if weight.dim() == 2
                else f"{name}_activation_scale"
            ] = torch.ones(())

    return rewritten(network, folder, settings, change)


@torch.no_grad()
def in_mxfp4(folder):
    network = families.model("gpt_oss", hidden_size=64, intermediate_size=96)

    def change(tensors):
        for name, weight in network.named_parameters():
            if name.endswith(("gate_up_proj", "down_proj")):
                experts, inputs, outputs = tensors.pop(name).shape
                codes = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
                scales = torch.randint(119, 122, codes.shape[:3], dtype=torch.uint8)
                weight.copy_(convert_moe_packed_tensors(codes, scales))
                tensors |= {f"{name}_blocks": codes, f"{name}_scales": scales}

    return network, rewritten(network, folder, {"quant_method": "mxfp4"}, change)


@pytest.mark.parametrize(
    ("form", "family"), [*((form, "olmo2") for form in FP8_FORMS), ("blocks", "qwen3_moe")]
)
def test_fp8_weights_are_times_their_scales(tmp_path, form, family):
    network = families.model(family, intermediate_size=40)
    folder = in_fp8(network, tmp_path, form)
    assert families.distance(tiny.load(folder), network, PROMPT) < 1e-4


def test_mxfp4_experts_stay_in_four_bits_on_a_cpu(tmp_path):
    network, folder = in_mxfp4(tmp_path)
    assert families.distance(tiny.load(folder, model_backend="reference"), network, PROMPT) < 1e-4
    assert 1e-4 < families.distance(tiny.load(folder), network, PROMPT) < 0.1  # inputs in 8 bits


def test_the_summary_names_what_was_widened(capfd, tmp_path):
    def summary(folder, *flags):
        return command.run(
            capfd, "--model", folder, "--device", "cpu", "--prompt", "Hi", *flags
        ).err

    fp8, (_, mxfp4) = in_fp8(tiny.model(), tmp_path / "a", "rows"), in_mxfp4(tmp_path / "b")
    assert "| FP8 weights widened" in summary(fp8)
    assert "| MXFP4 weights widened" in summary(mxfp4, "--model-backend", "reference")
    assert "widened" not in summary(mxfp4) + summary(fp8, "--quantize", "int8")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"quant_method": "awq"}, "quantized with awq, and only FP8"),
        ({"quant_method": "bitsandbytes"}, "quantized with bitsandbytes,"),
        ({"quant_method": "compressed-tensors", "format": "int-quantized"}, r"\(int-quantized\)"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, r"modelopt \(NVFP4\)"),
        ({"quant_method": "mxfp4"}, "quantized with mxfp4"),
        ({"bits": 4, "group_size": 64}, "an unnamed scheme"),
        (FP8 | {"weight_block_size": [96, 96]}, "not a power of two"),
        (FP8 | {"transform_config": {"R1": {}}}, "after a rotation"),
    ],
)
def test_another_scheme_is_refused_by_name_before_any_weights(tmp_path, settings, cause):
    tiny.model().config.save_pretrained(tmp_path)
    tiny.edit_config(tmp_path, quantization_config=settings)
    with pytest.raises(ValueError, match=cause):
        tiny.load(str(tmp_path))


@pytest.mark.parametrize(
    ("scales", "cause"), [(None, "has no scales"), (torch.ones(3, 3), "not fit")]
)
def test_fp8_without_fitting_scales_is_refused(tmp_path, scales, cause):
    def change(tensors):
        tensors[name] = tensors[name].to(torch.float8_e4m3fn)
        tensors |= {} if scales is None else {f"{name}_scale_inv": scales}

    name = "model.layers.0.self_attn.q_proj.weight"
    with pytest.raises(ValueError, match=f"FP8 weight {name}.* {cause}"):
        tiny.load(rewritten(tiny.model(), tmp_path, FP8, change))


def test_the_transformers_backend_refuses_them(tmp_path):
    with pytest.raises(ValueError, match="stored in FP8, which the transformers backend"):
        tiny.load(in_fp8(tiny.model(), tmp_path, "rows"), model_backend="transformers")
