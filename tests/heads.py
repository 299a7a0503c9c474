"""Tiny draft heads, what Transformers' classes compute with them, and what an engine drafts."""

import copy
import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

from tests import families, tiny
from tests.families import FULL, SLIDING


class Mtp(torch.nn.Module):
    """Qwen3.5's layer, wired as in vLLM and llama.cpp. The first entry is the latter's."""

    def __init__(self, target):
        super().__init__()
        config = copy.deepcopy(target.config)
        config.num_hidden_layers, config.layer_types = 1, [FULL]
        self.body, width = AutoModel.from_config(config, **tiny.EAGER).eval(), config.hidden_size
        self.fc = torch.nn.Linear(2 * width, width, bias=False)
        self.pre_fc_norm_embedding = copy.deepcopy(self.body.norm)
        self.pre_fc_norm_hidden = copy.deepcopy(self.body.norm)

    def weights(self):
        named = {f"mtp.{key.removeprefix('body.')}": x for key, x in self.state_dict().items()}
        return {key: x for key, x in named.items() if "embed_tokens" not in key}

    def logits(self, target, text, draft):
        """Those from which each token of the draft was drawn."""
        hidden = target.model(torch.tensor([text[:-1]])).last_hidden_state[0]
        hidden = torch.cat([torch.zeros_like(hidden[:1]), hidden])
        for count in range(len(draft)):
            embedded = target.model.embed_tokens(torch.tensor(text + draft[:count]))
            pair = self.pre_fc_norm_embedding(embedded), self.pre_fc_norm_hidden(hidden)
            own = self.body(inputs_embeds=self.fc(torch.cat(pair, 1))[None], use_cache=False)
            hidden = torch.cat([hidden, own.last_hidden_state[0, -1:]])
        return target.lm_head(hidden[len(text) :])

    def save(self, folder):
        """As one more shard of the target's."""
        index = Path(folder) / "model.safetensors.index.json"
        shards = json.loads(index.read_text())["weight_map"]
        save_file(self.weights(), Path(folder) / "mtp.safetensors")
        shards |= dict.fromkeys(self.weights(), "mtp.safetensors")
        index.write_text(json.dumps({"weight_map": shards}))


class Assistant:
    def __init__(self, target, text_changes=(), **changes):
        theirs = target.config
        text = {"model_type": "gemma4_text", "hidden_size": 12, "intermediate_size": 20}
        text |= {"num_hidden_layers": 3, "layer_types": [SLIDING, SLIDING, FULL]}
        text |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
        sliding, full = theirs.per_layer_config[0], theirs.per_layer_config[1]
        text |= {"head_dim": sliding.head_dim, "num_key_value_heads": sliding.num_key_value_heads}
        text |= {"global_head_dim": full.head_dim, "attention_k_eq_v": theirs.attention_k_eq_v}
        text |= {"num_global_key_value_heads": full.num_key_value_heads, "num_attention_heads": 2}
        text |= {"vocab_size": theirs.vocab_size, "sliding_window": theirs.sliding_window}
        changes = {"backbone_hidden_size": theirs.hidden_size} | changes
        text |= dict(text_changes)
        config = AutoConfig.for_model("gemma4_assistant", text_config=text, **changes)
        self.network = tiny.blurred(AutoModelForCausalLM.from_config(config).eval(), 0.2)
        if masked := self.network.masked_embedding:
            masked.token_ordering.copy_(torch.randperm(theirs.vocab_size))

    def logits(self, target, text, draft):
        """As Transformers' `generate` drives it, on the keys that the last token would see."""
        seen = target.model(
            torch.tensor([text[:-1]]), use_cache=False, return_shared_kv_states=True
        )
        hidden, stored = seen.last_hidden_state[:, -1:], seen.shared_kv_states
        window = [each[:, :, 1 - target.config.sliding_window :] for each in stored[SLIDING]]
        how = {"shared_kv_states": {SLIDING: tuple(window), FULL: stored[FULL]}}
        how["position_ids"], rows = torch.tensor([[len(text) - 1]]), []
        for token in [text[-1], *draft[:-1]]:
            embedded = target.model.embed_tokens(torch.tensor([[token]]))
            own = self.network(inputs_embeds=torch.cat([embedded, hidden], 2), **how)
            hidden, logits = own.last_hidden_state, own.logits[0, 0]
            if self.network.masked_embedding:  # it gives the other clusters one low value
                logits = logits.where(logits > logits.min(), -torch.inf)
            rows.append(logits)
        return torch.stack(rows)

    def save(self, folder):
        return tiny.save(self.network, folder)


class Pair:
    """A target of this family, and its head. `options` load them."""

    def __init__(self, family, folder, assistant=(), **sizes):
        self.target = families.model(family, **sizes)
        self.folder = families.save(family, self.target, Path(folder) / "target")
        self.options = {"draft_tokens": 3, "draft_quantize": "none"}
        if family.startswith("qwen"):
            self.head = tiny.blurred(Mtp(self.target), 0.15)
            self.head.save(self.folder)
            self.options["draft"] = "mtp"
        else:
            self.head = Assistant(self.target, **dict(assistant))
            self.options["draft"] = self.head.save(Path(folder) / "assistant")

    def load(self, **options):
        return tiny.load(self.folder, **self.options | options)


def watch_drafts(llm):
    """A list that from now on gains the text, the tokens and the logits of each of its drafts."""
    model, drafts, passes = llm._engine.loop.drafter.model, [], []
    propose, forward = model.propose, model._runner.forward

    def watched_forward(*call):
        logits = forward(*call)
        passes.extend([logits.cpu().clone()] if len(logits) else [])
        return logits

    def watched_propose(batch, places, proposal, *rest):
        passes.clear()
        propose(batch, places, proposal, *rest)
        rows = [iter(each) for each in passes]
        for place in places:
            text, length = batch[place].sequence.token_ids, proposal.lengths[place]
            tokens = proposal.token_ids[place, :length].tolist()
            drafts.append((list(text), tokens, torch.stack([next(x) for x in rows[:length]])))

    model.propose, model._runner.forward = watched_propose, watched_forward
    return drafts


@torch.no_grad()
def assert_as_transformers(drafts, target, head, tolerance=2e-4):
    assert drafts
    for text, tokens, logits in drafts:
        expected = head.logits(target, text, tokens)
        torch.testing.assert_close(logits, expected, rtol=0, atol=tolerance)
