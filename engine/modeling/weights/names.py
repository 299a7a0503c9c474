"""One name for each weight, however its publisher or a release of Transformers spelled it."""

import re

_SPELLINGS = [
    (re.compile(r"^(model\.)?language_model\.lm_head\."), "lm_head."),
    (re.compile(r"^(model\.)?language_model\.(model\.)?"), "model."),
    (re.compile(r"^model\.mtp\."), "mtp."),
    (re.compile(r"\.block_sparse_moe\."), ".mlp."),
    (re.compile(r"(\.experts\.\d+)\.w1\."), r"\1.gate_proj."),
    (re.compile(r"(\.experts\.\d+)\.w2\."), r"\1.down_proj."),
    (re.compile(r"(\.experts\.\d+)\.w3\."), r"\1.up_proj."),
]
# Vision and audio towers, what joins them to the text model, and heads that draft tokens.
_BESIDE_THE_TEXT_MODEL = re.compile(
    r"(model\.)?(vision_\w+|visual|audio_\w+|embed_vision|embed_audio|multi_modal_projector|mtp)\."
)


def usual_name(key: str) -> str:
    """As the definitions spell it: that of a model with text alone, and with separate experts."""
    for pattern, usual in _SPELLINGS:
        key = pattern.sub(usual, key)
    return key


def is_of_text_model(key: str) -> bool:
    return not _BESIDE_THE_TEXT_MODEL.match(key)
