"""Sets up the kind of draft that was asked for, and what chooses its length."""

from dataclasses import replace
from typing import NamedTuple

from engine.modeling.drawer import Drawer
from engine.modeling.model_runner import Network
from engine.runtime.config import Plan
from engine.scheduling.block_manager import BlockPool
from engine.spec_decode.draft_length import LENGTHS, AutoLength
from engine.spec_decode.draft_model import DraftModel
from engine.spec_decode.early_stop import EarlyStop
from engine.spec_decode.ngram import NgramDraft
from engine.spec_decode.proposal import Proposer
from engine.spec_decode.self_draft import SelfDraft


class Drafting(NamedTuple):
    proposer: Proposer | None = None
    most_tokens: int = 0  # for a sequence in a step
    auto_length: AutoLength | None = None


def drafting_for(plan: Plan, network: Network | None, target: Drawer, pool: BlockPool) -> Drafting:
    """`network` is the draft model's, if there is one."""
    draft, early_stop, share = plan.draft, None, 0.0
    if draft and network:
        is_free_to_read = plan.device.type == "cpu" and plan.backend != "cuda"
        early_stop = EarlyStop() if is_free_to_read else None
        share = draft.weight_bytes / plan.target.weight_bytes
        is_self = plan.options.draft == "self"
        own = (
            replace(target.runner, network=network) if is_self else draft.runner(network, pool.size)
        )
        kind = SelfDraft if is_self else DraftModel
        proposer: Proposer = kind(replace(target, runner=own), draft.context, pool, early_stop)
    elif plan.options.draft == "ngram":
        proposer = NgramDraft(plan.target.vocab_size, plan.device)
    else:
        return Drafting()
    if plan.draft_tokens is not None:
        return Drafting(proposer, plan.draft_tokens)
    return Drafting(proposer, LENGTHS[-1], AutoLength(proposer, share, early_stop))
