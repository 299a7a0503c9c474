"""Puts together the proposers that the options ask for."""

from dataclasses import replace
from functools import partial

from engine.errors import warn
from engine.modeling.backends.base import Model
from engine.modeling.checkpoint import Checkpoint
from engine.modeling.draft_head import DraftHead, ModelWithHead
from engine.modeling.model_runner import ModelRunner
from engine.runtime.cache_plan import CachePlan
from engine.runtime.config import EngineConfig
from engine.scheduling.block_manager import BlockManager
from engine.spec_decode.draft_head import AssistantDraft, MtpDraft
from engine.spec_decode.draft_length import AutoDraftLength
from engine.spec_decode.draft_model import DraftModel, SelfDraft
from engine.spec_decode.drafter import Drafter
from engine.spec_decode.early_stop import EarlyStop
from engine.spec_decode.jump_forward import JumpForward
from engine.spec_decode.ngram import NgramProposer
from engine.spec_decode.proposer import Proposer
from engine.spec_decode.suffix import SuffixProposer
from engine.system.native import UnavailableError


def make_drafter(
    config: EngineConfig,
    models: dict[Checkpoint, Model],
    target: ModelRunner,
    cache: CachePlan,
    blocks: BlockManager,
) -> Drafter | None:
    if not config.lookahead:
        return None
    model, share = _draft_model(config, models, target, cache, blocks)
    rule = AutoDraftLength(model, share) if config.draft_tokens is None else None
    proposers = _proposers(config, has_model=model is not None)
    return Drafter(
        proposers, model, rule, blocks, config.lookahead, config.most_verified, config.device
    )


def _proposers(config: EngineConfig, has_model: bool) -> list[Proposer]:
    if config.options.is_lossy:
        return [] if has_model else [NgramProposer()]
    if has_model and config.draft_tokens:
        return [JumpForward()]  # for the steps in which the model cannot draft
    try:
        return [JumpForward(), SuffixProposer() if config.is_exact else NgramProposer()]
    except UnavailableError as error:
        warn(f"each text drafts only from itself, since {error}")
        return [JumpForward(), NgramProposer()]


def _draft_model(
    config: EngineConfig,
    models: dict[Checkpoint, Model],
    target: ModelRunner,
    cache: CachePlan,
    blocks: BlockManager,
) -> tuple[DraftModel | None, float]:
    """With its size as a part of the target's."""
    if config.head:
        return _draft_head(config, config.head, target, blocks), config.head.share
    if not (draft := config.draft):
        return None, 0.0
    is_self = config.options.draft == "self"
    kv_cache = target.kv_cache if is_self else draft.backend.kv_cache(cache.draft_size)
    network, _ = draft.backend.start(models[draft], kv_cache, draft.vocab_size)
    runner = replace(target, model=network, kv_cache=kv_cache, vocab_size=draft.vocab_size)
    model = (SelfDraft if is_self else DraftModel)(
        runner,
        draft.context,
        config.step_size.tokens,
        blocks,
        _early_stop(config),
        cache.draft.is_bounded,
    )
    return model, draft.backend.weight_bytes / config.target.backend.weight_bytes


def _draft_head(
    config: EngineConfig, head: DraftHead, target: ModelRunner, blocks: BlockManager
) -> DraftModel:
    assert isinstance(target.model, ModelWithHead)
    how = config.context, config.step_size.tokens, blocks, _early_stop(config)
    if head.graph.cache_spec.layers:  # an assistant stores no keys and values
        forward = partial(MtpDraft.forward, target.model)
        return MtpDraft(replace(target, model=forward), *how, is_bounded=False)
    clusters = head.fetch_clusters and head.fetch_clusters(config.device)
    forward = partial(AssistantDraft.forward, target.model, clusters)
    return AssistantDraft(replace(target, model=forward), *how, is_bounded=False)


def _early_stop(config: EngineConfig) -> EarlyStop | None:
    is_free_to_read = config.device.type == "cpu" and config.sampler != "cuda"
    return EarlyStop() if is_free_to_read else None
