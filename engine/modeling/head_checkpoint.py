"""Finds a target's draft head: in its own checkpoint, or in an assistant's."""

from functools import cache
from typing import Any

import torch

from engine.errors import InputError
from engine.modeling.architectures import assistant_graphs, has_mtp_definition, mtp_graphs
from engine.modeling.architectures.gemma4_assistant import PREFIX
from engine.modeling.backends.base import Source
from engine.modeling.checkpoint import Checkpoint, explaining
from engine.modeling.draft_head import Clusters, DraftHead
from engine.modeling.gguf.model import GgufModel
from engine.modeling.graph import Graph
from engine.modeling.hub import ModelFiles
from engine.modeling.weights.loader import find_weights, no_such_weight, stored_weights
from engine.modeling.weights.names import usual_name
from engine.modeling.weights.quantized import scheme_of
from engine.modeling.weights.weight import Weight

_ORDERING = "masked_embedding.token_ordering"  # the tokens of one cluster after another


def holds_mtp(target: Checkpoint) -> bool:
    """By its weights, since a fine-tune's config may still count a layer that it has dropped."""
    return has_mtp_definition(target.config) and _has_mtp(target.source, target.label)


def mtp_head(target: Checkpoint, quantization: str | None, rounds_lm_head: bool) -> DraftHead:
    # The target will hold the head, so a head that held the target would keep both alive.
    source, label, dtype = target.source, target.label, target.dtype
    if not has_mtp_definition(target.config):
        raise InputError(f"draft is mtp, but only Qwen3.5 has that head, and not {label}")
    with explaining("cannot load the mtp head of", label):
        graphs = mtp_graphs(target.config)

    @cache
    def fetch_weights() -> dict[str, Weight]:
        if not _has_mtp(source, label):
            raise InputError(f"draft is mtp, but {label} has no weights for that head")
        with explaining("cannot load the mtp head of", label):
            if isinstance(source, GgufModel):
                return _own_weights(*graphs, source.mtp_weights(graphs[1]), dtype)
            return _own_weights(*graphs, _stored(source), dtype)

    return DraftHead(*graphs, fetch_weights, quantization, rounds_lm_head)


def assistant_head(
    target: Checkpoint, files: ModelFiles, config: Any, quantization: str | None
) -> DraftHead:
    label, dtype = f"draft {files.source}", target.dtype
    with explaining(f"{label} cannot draft for", target.label):
        scheme_of(config)  # refuses one that does not load
        graphs = assistant_graphs(target.config, config)

    @cache
    def fetch_weights() -> dict[str, Weight]:
        with explaining("cannot load", label):
            stored = _stored(files)
            if config.tie_word_embeddings and "model.embed_tokens.weight" in stored:
                stored.setdefault("lm_head.weight", stored["model.embed_tokens.weight"])
            return _own_weights(*graphs, {PREFIX + x: y for x, y in stored.items()}, dtype)

    def fetch_clusters(device: torch.device) -> Clusters:
        tokens = config.text_config.vocab_size
        with explaining("cannot load", label):
            ordering = _stored(files).get(_ORDERING)
            if not ordering or ordering.shape != (tokens,):
                raise no_such_weight(_ORDERING)
            of_token = ordering.read().argsort() // (tokens // config.num_centroids)
        return Clusters(of_token.to(device), config.centroid_intermediate_top_k)

    clusters = fetch_clusters if config.use_ordered_embeddings else None
    return DraftHead(*graphs, fetch_weights, quantization, fetch_clusters=clusters)


def _has_mtp(source: Source, label: str) -> bool:
    if isinstance(source, GgufModel):
        return source.has_mtp
    with explaining("cannot load", label):
        return "mtp.norm.weight" in _stored(source)


def _stored(files: ModelFiles) -> dict[str, Weight]:
    return {usual_name(key): x for key, x in stored_weights(files.fetch_weights()).items()}


def _own_weights(
    target: Graph, graph: Graph, stored: dict[str, Weight], dtype: torch.dtype
) -> dict[str, Weight]:
    return find_weights([x for x in graph.weights if x not in target.weights], graph, stored, dtype)
