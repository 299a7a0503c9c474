"""Sets up the kind of draft that was asked for, and what chooses its length."""

from dataclasses import replace
from typing import NamedTuple

from engine.modeling.drawer import Drawer
from engine.modeling.model_runner import Network
from engine.runtime.config import EngineConfig
from engine.scheduling.block_manager import BlockManager
from engine.spec_decode.draft_length import LENGTHS, AutoDraftLength
from engine.spec_decode.draft_model import DraftModel
from engine.spec_decode.early_stop import EarlyStop
from engine.spec_decode.ngram import NgramDraft
from engine.spec_decode.proposal import Proposer
from engine.spec_decode.self_draft import SelfDraft


class Drafting(NamedTuple):
    proposer: Proposer | None = None
    most_tokens: int = 0  # for a sequence in a step
    draft_length: AutoDraftLength | None = None


def drafting_for(
    config: EngineConfig, network: Network | None, target: Drawer, block_manager: BlockManager
) -> Drafting:
    """`network` is the draft model's, if there is one."""
    draft, early_stop, share = config.draft, None, 0.0
    if draft and network:
        is_free_to_read = config.device.type == "cpu" and config.backend != "cuda"
        early_stop = EarlyStop() if is_free_to_read else None
        share = draft.weight_bytes / config.target.weight_bytes
        is_self = config.options.draft == "self"
        own = (
            replace(target.runner, network=network)
            if is_self
            else draft.runner(network, block_manager.size)
        )
        kind = SelfDraft if is_self else DraftModel
        proposer: Proposer = kind(
            replace(target, runner=own), draft.context, block_manager, early_stop
        )
    elif config.options.draft == "ngram":
        proposer = NgramDraft(config.target.vocab_size, config.device)
    else:
        return Drafting()
    if config.draft_tokens is not None:
        return Drafting(proposer, config.draft_tokens)
    return Drafting(proposer, LENGTHS[-1], AutoDraftLength(proposer, share, early_stop))
