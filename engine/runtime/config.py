"""All that follows from the options before any weights load, so that a bad call fails early."""

import datetime
from dataclasses import replace

import torch

from engine.errors import InputError, restated, warn
from engine.modeling.backends.base import LoadConfig
from engine.modeling.checkpoint import Checkpoint
from engine.modeling.draft_head import DraftHead
from engine.modeling.forward_batch import STEP_SIZES, StepSize
from engine.modeling.head_checkpoint import holds_mtp, mtp_head
from engine.modeling.precision import TooLargeToWidenError
from engine.options.call import Call
from engine.options.engine import EngineOptions
from engine.runtime.cache_plan import NO_MODEL, CachedModel, CachePlan
from engine.runtime.draft_choice import auto_draft_quantization, choose_draft, draft_quantization
from engine.runtime.request_builder import RequestBuilder
from engine.sampling.sampler import choose_sampler
from engine.scheduling.limits import Capacity
from engine.spec_decode.estimates import LENGTHS
from engine.structured.grammars import Grammars
from engine.system.memory import device_memory, gib, host_memory
from engine.text.detokenizer import Vocabulary
from engine.text.messages import Conversation
from engine.text.prompts import PromptEncoder
from engine.text.replies import Replies
from engine.text.tool_calls import ToolCallParser

SPARE_TOKENS = 1024  # of finished texts, for which the prefix cache may take more memory
LOSSY_DRAFT_TOKENS = 4  # in place of auto, under which the text would depend on the clock
STATE_DRAFT_TOKENS = 7  # at most by default, since recurrent state needs memory to take each back
CACHE_SHARE = {"cpu": 0.25, "cuda": 0.7}  # of what the weights leave; activations need some too
RESULT_SHARE = 2 / 3  # of the host's memory that the weights and the KV cache leave
LEAST_RESULT_BYTES = 64 << 20  # beside a cache that was asked to take all
LARGE_GPU_BYTES = 64 << 30


class EngineConfig:
    def __init__(self, options: EngineOptions, memory: int | None = None, sharers: int = 1) -> None:
        """`memory` stands in for the device's, which this many engines are to share."""
        self.options = options
        model, limit = str(options.model), options.max_model_len
        try:
            target = self._open_target(_choose_device(options))
        except TooLargeToWidenError as error:
            if options.device != "auto" or "cuda" in (options.model_backend, options.sampler):
                raise
            warn(f"running on the CPU, since {error}")
            target = self._open_target(torch.device("cpu"))
        self.device, self.step_size = device, size = self._load.device, self._load.step_size
        self.target, self.context = target, target.context
        self.sampler = choose_sampler(options.sampler, device, self.target.vocab_size)
        if limit is not None and limit > self.context:
            raise InputError(f"max_model_len is {limit}, but model {model} takes {self.context}")
        draft = choose_draft(options, target, self._load)
        self.draft = draft if isinstance(draft, Checkpoint) else None
        self.head = draft if isinstance(draft, DraftHead) else None
        if self.draft and options.draft != "self":
            require_one_tokenizer(target, self.draft, but_for_added=True)
        if self.head:
            with restated(f"draft {options.draft}: "):
                target.backend = target.backend.with_head(self.head)
        self.candidate_window = None  # unless drafted candidates may win, which is lossy
        self.draft_tokens = None if options.draft_tokens == "auto" else int(options.draft_tokens)
        if options.is_lossy:
            self.candidate_window = min(options.candidate_window, self.target.vocab_size)
            self.draft_tokens = self.draft_tokens or LOSSY_DRAFT_TOKENS
        self.lookahead = self._most_drafted()
        self.reserved_lookahead = self.lookahead if self.draft_tokens else 0
        # A GPU has room for so many logits. A lossy text would change with its draft's length.
        is_bounded = device.type == "cuda" and not options.is_lossy
        self.most_verified = size.logit_rows if is_bounded else None
        self.checkpoints = [self.target]
        if self.draft and self.draft is not self.target:
            self.checkpoints.insert(0, self.draft)  # the smaller fails sooner
        self.date = datetime.date.fromisoformat(options.chat_date or str(datetime.date.today()))
        tokenizer, ends = target.tokenizer, target.end_token_ids
        self.encoder = PromptEncoder(tokenizer, target.bos_token_id, self.context, self.date, ends)
        self._grammars = Grammars(tokenizer, target.vocab_size)
        # A GPU's KV cache takes its memory at once, and a size that was asked for is there to use.
        is_elastic = device.type == "cpu" and options.kv_cache_tokens is None
        self.spare_tokens = SPARE_TOKENS if is_elastic else None
        self._memory = (memory or device_memory(device)) // sharers
        self._host_memory = (memory or host_memory()) // sharers
        self.cache_plan()  # refuses a cache that cannot fit

    def check_call(self, call: Call) -> None:
        """Refuses what would fail every request of a command."""
        command, prompt = call.command, object()
        if command.wants_chat:
            self.encoder.chat.template(command.chat_options)
            prompt = Conversation([{"role": "user", "content": ""}], None, command.chat_options)
        self.request_builder().prepare(prompt, call.sampling)

    def request_builder(self, result_copies: int = 1) -> RequestBuilder:
        """`result_copies` is how many times its size a result takes on its way out."""
        target, cache, spare = self.target, self.cache_plan(), self._host_memory
        if self.device.type == "cpu":
            spare -= self._weight_bytes + cache.bytes
        for_results = max(int(spare * RESULT_SHARE / result_copies), LEAST_RESULT_BYTES)
        capacity = Capacity(self.context, cache.longest_text, for_results, target.vocab_size)
        vocabulary = Vocabulary(target.tokenizer)
        return RequestBuilder(
            self.encoder,
            vocabulary,
            Replies(target.tokenizer, self.encoder, vocabulary),
            ToolCallParser(target.tokenizer, vocabulary),
            self._grammars,
            capacity,
            target.end_token_ids,
            target.sampling_defaults,
        )

    @property
    def auto_draft_quantize(self) -> str:
        return auto_draft_quantization(self._load) or "none"

    def _open_target(self, device: torch.device) -> Checkpoint:
        options = self.options
        dtype, cache_dtype = (
            None if name == "auto" else getattr(torch, name)
            for name in (options.dtype, options.kv_cache_dtype)
        )
        quantization = None if options.quantize == "none" else options.quantize
        size = step_size(device, options.max_batch_size)
        self._load = LoadConfig(
            device, dtype, quantization, options.model_backend, size, cache_dtype
        )
        files = options.revision, options.tokenizer, options.adapter
        return Checkpoint("model", str(options.model), self._load, options.max_model_len, *files)

    @property
    def is_exact(self) -> bool:
        """Whether no draft can change a text by a single bit."""
        return self.target.backend.is_batch_invariant and self.options.verify == "exact"

    def _most_drafted(self) -> int:
        """By one sequence in a step."""
        if self.options.draft == "none" or not (self.options.has_draft or self.is_exact):
            return 0
        if self.draft_tokens is not None:
            return min(self.draft_tokens, self.context)
        is_costly = self.target.backend.cache_spec.has_state and not self.options.has_draft
        return STATE_DRAFT_TOKENS if is_costly else LENGTHS[-1]

    def fetch_weights(self) -> None:
        """Only they show whether the model has a draft head, which auto then takes."""
        for checkpoint in self.checkpoints:
            checkpoint.fetch_weights()
        if self.head:
            self.head.fetch_weights()
        elif self.lookahead and not self.options.has_draft and holds_mtp(self.target):
            self._try_own_head()

    def _try_own_head(self) -> None:
        """Nobody asked for it, so it must not fail the load."""
        target, alone = self.target, self.target.backend
        quantization = draft_quantization(self.options, self._load)
        try:
            head = mtp_head(target, quantization, rounds_lm_head=False)
            head.fetch_weights()
            target.backend = alone.with_head(head)
            self.cache_plan()
            self.head = head
        except InputError as error:
            target.backend = alone
            warn(f"drafting without the model's mtp head: {error}")

    def cache_plan(self) -> CachePlan:
        """Its default size rests on estimates until the weights are loaded."""
        options, device, spare = self.options, self.device, self._memory - self._weight_bytes
        draft = None if options.draft == "self" else self.draft
        target_model, draft_model = (
            CachedModel(x.backend.cache_spec, x.cache_dtype.itemsize, x.context) if x else NO_MODEL
            for x in (self.target, draft)
        )
        plan = CachePlan(
            target_model,
            draft_model,
            self.step_size,
            self.lookahead,
            options.prefix_cache,
            self.reserved_lookahead,
        )
        plan = plan.with_sequences_for(budget := int(spare * CACHE_SHARE[device.type]))
        # One sequence's recurrent state may take more than the share.
        budget = max(budget, min(spare, 2 * replace(plan, tokens=1).bytes))
        if not (default := plan.most_tokens(budget, plan.useful_tokens)):
            sizes = f"need {gib(self._weight_bytes)}, and {device} has {gib(self._memory)}"
            raise InputError(f"too little memory: the weights {sizes}")
        tokens = options.kv_cache_tokens or default
        if (room := plan.most_tokens(spare, tokens)) < tokens:
            raise InputError(
                f"too little memory for kv_cache_tokens {tokens:,}: {device} has "
                f"{gib(spare)} beside the weights, which holds {room:,} tokens at most"
            )
        plan = replace(plan, tokens=tokens)
        return plan if self.spare_tokens else plan.keeping_more(budget)

    @property
    def _weight_bytes(self) -> int:
        return sum(each.backend.weight_bytes for each in self.checkpoints)


def step_size(device: torch.device, max_batch_size: int | None) -> StepSize:
    is_large = device.type == "cuda" and torch.cuda.mem_get_info(device)[1] >= LARGE_GPU_BYTES
    size = STEP_SIZES["large cuda" if is_large else device.type]
    return size._replace(sequences=max_batch_size or size.sequences)


def _choose_device(options: EngineOptions) -> torch.device:
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    device = torch.device(name := options.device_given(gpus))
    if device.type == "cuda" and (device.index or 0) >= gpus:
        raise InputError(f"device is {name}, but torch finds {gpus} GPUs")
    return torch.empty(0, device=device).device  # resolves "cuda" to "cuda:0"


def require_one_tokenizer(
    target: Checkpoint, other: Checkpoint, but_for_added: bool = False
) -> None:
    """A draft may differ in its added tokens, since a wrong proposal costs only time."""
    if target.tokenizer is None or other.tokenizer is None:
        return
    pair = target.tokenizer, other.tokenizer
    differing = {token for _, token in pair[0].get_vocab().items() ^ pair[1].get_vocab().items()}
    if but_for_added:
        differing -= {token for each in pair for token in each.added_tokens_decoder}
    if differing:
        raise InputError(f"{other.label} and {target.label} have different tokenizers")
