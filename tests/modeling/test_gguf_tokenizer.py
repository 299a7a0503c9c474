"""A GGUF file's tokenizer against the original, from metadata as llama.cpp's converter has it."""

import io
import json
import pickle
from types import SimpleNamespace

import pytest
import sentencepiece
from huggingface_hub import hf_hub_download
from jinja2.exceptions import SecurityError
from tokenizers import pre_tokenizers
from transformers import AutoTokenizer, LlamaTokenizer, TokenizersBackend
from transformers.tokenization_utils_base import generate_merges

from engine.errors import InputError
from engine.modeling.gguf.tokenizer import end_token_ids, tokenizer_of
from engine.runtime.config import require_one_tokenizer
from engine.structured.token_table import TokenTable
from engine.text.detokenizer import Detokenizer, Vocabulary
from engine.text.token_guard import TokenGuard
from tests import tiny

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
BYTES = sorted(pre_tokenizers.ByteLevel.alphabet())
TEXTS = [
    "",
    "the quick brown fox",
    "I'm sure they'LL pay 1234567.89 , or  1½ .",
    "Steps:\n\n1. jump\r\n\t2. over   the    lazy dog \n",
    "naïve cafe\u0301 日本語 🦙\u200d🔥 \x00",
    "a<|endoftext|> b <|im_start|>user\n<s>the</s> [PAD50300]",
    *(f"dog{' ' * n}fox" for n in range(2, 20)),
]


def metadata(**values):
    return {f"tokenizer.ggml.{key}": value for key, value in values.items() if value is not None}


def small(added=None, **changes):
    """A token for each byte, "ab", and then the added ones."""
    added = added or {}
    values = {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": [*BYTES, "ab", *added],
        "token_type": [NORMAL] * 257 + [*added.values()],
        "merges": ["a b"],
    }
    return metadata(**values | changes)


def pieces(tokenizer, text):
    return tokenizer.convert_ids_to_tokens(tokenizer.encode(text))


def assert_alike(ours, original, texts=TEXTS):
    for text in texts:
        assert (ids := ours.encode(text)) == original.encode(text), text
        for skip in (False, True):
            how = {"skip_special_tokens": skip, "clean_up_tokenization_spaces": False}
            assert ours.decode(ids, **how) == original.decode(ids, **how)


@pytest.fixture(scope="module", params=[(SMOLLM2, "smollm"), (tiny.GPT2, "gpt-2")], ids=str)
def real(request):
    """From tokenizer.json as it is: AutoTokenizer drops SmolLM2's rule for digits."""
    name, pre = request.param
    with open(path := hf_hub_download(name, "tokenizer.json"), encoding="utf-8") as file:
        model = json.load(file)["model"]
    original = TokenizersBackend(tokenizer_file=path)
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    added, fillers = original.added_tokens_decoder, range(len(tokens), 50304)
    values = metadata(
        model="gpt2",
        pre=pre,
        tokens=tokens + [f"[PAD{n}]" for n in fillers],
        token_type=[CONTROL if n in added else NORMAL for n in range(len(tokens))]
        + [UNUSED] * len(fillers),
        merges=[each if isinstance(each, str) else " ".join(each) for each in model["merges"]],
    )
    return tokenizer_of(values), original


@pytest.fixture(scope="module")
def trained():
    """A SentencePiece model as Llama 2's was trained, and its metadata."""
    file = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["the quick brown fox jumps over the lazy dog, they say"] * 9),
        model_writer=file,
        model_type="bpe",
        vocab_size=340,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    model = sentencepiece.SentencePieceProcessor(model_proto=file.getvalue())
    ids = range(model.vocab_size())
    types = [UNKNOWN, CONTROL, CONTROL] + [BYTE if model.is_byte(n) else NORMAL for n in ids[3:]]
    tokens, scores = [*map(model.id_to_piece, ids)], [*map(model.get_score, ids)]
    return model, {"model": "llama", "tokens": tokens, "scores": scores, "token_type": types}


def extended(values, added, score=-1000.0, **changes):
    more = {"tokens": [*added], "token_type": [*added.values()], "scores": [score] * len(added)}
    return metadata(**values | {key: values[key] + more[key] for key in more} | changes)


def test_byte_level_bpe_reads_and_writes_as_the_original(real):
    assert_alike(*real)
    ours, original = real
    assert Vocabulary(ours).is_bytewise
    assert Vocabulary(ours).special_ids == Vocabulary(original).special_ids


def test_the_fillers_at_the_end_do_not_make_it_another_tokenizer(real):
    require_one_tokenizer(*(SimpleNamespace(tokenizer=each, label="") for each in real))


def test_a_filler_among_the_tokens_is_special():
    tokenizer = tokenizer_of(small({"[PAD257]": UNUSED, "<x>": CONTROL, "[PAD259]": USER_DEFINED}))
    assert Vocabulary(tokenizer).special_ids == {"[PAD257]": 257, "<x>": 258}
    assert len(tokenizer) == 259


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("gpt-2", "Mc|Coy|'|S| 1234|.|\n|/|e|\u0301|\n|\n|5"),
        ("refact", "Mc|Coy|'|S| |1|2|3|4|.|\n|/|e|\u0301|\n\n|5"),
        ("dbrx", "Mc|Coy|'S| |123|4|.\n|/e|\u0301\n\n|5"),
        ("llama-bpe", "Mc|Coy|'S| |123|4|.\n|/e|\u0301\n\n|5"),
        ("qwen2", "Mc|Coy|'S| |1|2|3|4|.\n|/e|\u0301\n\n|5"),
        ("qwen35", "Mc|Coy|'S| |1|2|3|4|.\n|/e\u0301|\n\n|5"),
        ("tekken", "Mc|Coy|'S| |1|2|3|4|.\n/|e\u0301|\n\n|5"),
        ("gpt-4o", "Mc|Coy'S| |123|4|.\n/|e\u0301|\n\n|5"),
    ],
)
def test_a_text_is_split_as_its_pre_tokenizer_does(pre, words):
    if pre not in ("tekken", "gpt-4o"):  # only these split where the case changes
        words = words.replace("|", "", 1)
    text, split = words.replace("|", ""), tokenizer_of(small(pre=pre)).backend_tokenizer
    spans = [span for _, span in split.pre_tokenizer.pre_tokenize_str(text)]
    assert "|".join(text[start:end] for start, end in spans) == words


def test_the_pre_tokenizer_decides_on_nfc_and_on_whole_words():
    qwen, llama = (tokenizer_of(small({"ba": NORMAL}, pre=pre)) for pre in ("qwen2", "llama-bpe"))
    assert (pieces(qwen, "ba"), pieces(llama, "ba")) == (["b", "a"], ["ba"])
    assert qwen.encode("e\u0301") == qwen.encode("é") == llama.encode("é")
    assert llama.encode("e\u0301") != llama.encode("é")


@pytest.mark.parametrize("has_scores", [True, False])
def test_sentencepiece_gives_the_ids_of_its_own_library(trained, has_scores):
    model, values = trained
    flat = {} if has_scores else {"scores": [-1000.0] * model.vocab_size()}
    tokenizer = tokenizer_of(metadata(**values | flat))
    for text in (text for text in TEXTS if "<s>" not in text):
        assert (ids := tokenizer.encode(text)) == model.encode(text, add_bos=True)
        detokenizer = Detokenizer(Vocabulary(tokenizer), [], skip_special=True)
        assert "".join(map(detokenizer.push, ids)) == text


@pytest.mark.parametrize("prefix", [True, False])
def test_sentencepiece_places_spaces_as_transformers_does(trained, prefix):
    runs = dict.fromkeys(["▁▁", "▁▁▁▁", "▁▁▁", "▁▁▁▁▁▁"], NORMAL)
    values = extended(trained[1], runs, -1e9, add_space_prefix=prefix)
    tokens, scores = values["tokenizer.ggml.tokens"], values["tokenizer.ggml.scores"]
    vocab = {token: n for n, token in enumerate(tokens)}
    merges = generate_merges(vocab, dict(zip(tokens, scores, strict=True)))
    original = LlamaTokenizer(vocab, merges, add_prefix_space=prefix, add_bos_token=True)
    assert_alike(tokenizer_of(values), original, [*TEXTS, " the", "   the"])


def test_gemmas_runs_of_spaces_come_before_other_pieces(trained):
    runs = dict.fromkeys(["  ", "   ", "\n\n"], USER_DEFINED)
    tokenizer = tokenizer_of(extended(trained[1], runs, add_space_prefix=False))
    assert pieces(tokenizer, " the     the\n\n")[:4] == ["<s>", "▁the", "▁▁▁", "▁▁"]
    assert tokenizer.decode(tokenizer.encode("  a\n\n"), skip_special_tokens=True) == "  a\n\n"


def test_gemma_4_has_merges_and_special_channels():
    added = {"<bos>": CONTROL, "<|channel>": USER_DEFINED, "<0x0A>": BYTE}
    values = metadata(
        model="gemma4",
        tokens=[*added, "▁", "a", "▁a"],
        token_type=[*added.values(), NORMAL, NORMAL, NORMAL],
        merges=["▁ a"],
        bos_token_id=0,
    )
    assert (tokenizer := tokenizer_of(values)).encode("a a<|channel>\n") == [0, 4, 5, 1, 2]
    assert tokenizer.decode([0, 5, 1, 2], skip_special_tokens=True) == " a\n"


def test_phis_tokens_take_in_white_space(trained):
    added = dict.fromkeys(["<|user|>", "<|placeholder6|>"], CONTROL)
    phi3 = tokenizer_of(extended(trained[1], added))
    assert pieces(phi3, " the<|user|>\nthe") == ["<s>", "▁", "▁the", "<|user|>", "▁the"]
    phi4 = tokenizer_of(small({"<|im_sep|>": CONTROL, "<|dummy_85|>": CONTROL}))
    assert pieces(phi4, "a <|im_sep|>\nb") == ["a", "<|im_sep|>", "b"]


def test_control_tokens_are_special_and_user_defined_ones_are_text():
    tokenizer = tokenizer_of(small({"<|turn|>": CONTROL, "<think>": USER_DEFINED}))
    assert tokenizer.encode("ab<|turn|><think>") == [256, 257, 258]
    assert tokenizer.decode([256, 257, 258], skip_special_tokens=True) == "ab<think>"
    table = TokenTable(tokenizer, 259)
    assert (table.tokens[256], table.is_text(256), table.is_text(257)) == (b"ab", True, False)

    guard = TokenGuard(pickle.loads(pickle.dumps(tokenizer)), frozenset({"<|turn|>"}), "")
    ids = guard.encode(lambda change: f"{change('<|turn|>')}<|turn|>", lambda text: None)
    assert (ids.count(257), tokenizer.decode(ids)) == (1, "<|turn|><|turn|>")


@pytest.mark.parametrize(
    ("changes", "how", "expected"),
    [
        ({}, {}, [256]),
        ({"pre": "llama-bpe"}, {}, [257, 256]),
        ({"pre": "llama-bpe", "add_bos_token": False}, {}, [256]),
        ({"add_bos_token": True, "add_eos_token": True}, {}, [257, 256, 258]),
        ({"add_bos_token": True}, {"add_bos_token": False}, [256]),
        ({"padding_token_id": BYTES.index("a")}, {}, [256]),  # which stays a letter
    ],
)
def test_bos_and_eos_are_added_as_the_file_says(changes, how, expected):
    values = small({"<s>": CONTROL, "</s>": CONTROL}, bos_token_id=257, eos_token_id=258, **changes)
    assert tokenizer_of(values, **how).encode("ab") == expected


def test_a_saved_tokenizer_loads_again(tmp_path):
    tokenizer = tokenizer_of(small({"<s>": CONTROL}, bos_token_id=257, add_bos_token=True))
    tokenizer.save_pretrained(tmp_path)
    assert_alike(tokenizer, AutoTokenizer.from_pretrained(tmp_path))


def test_chat_templates_are_chosen_by_name_and_run_in_the_sandbox():
    values = small({"<s>": CONTROL}, bos_token_id=257)
    assert tokenizer_of(values).chat_template is None
    values["tokenizer.chat_template"] = default = "{{ bos_token }}{{ messages[0].content }}"
    assert tokenizer_of(values).chat_template == default
    values["tokenizer.chat_template.tool_use"] = "{{ messages.append(1) }}"
    apply, chat = tokenizer_of(values).apply_chat_template, [{"role": "user", "content": "Hi"}]
    assert apply(chat, tokenize=False) == "<s>Hi"
    with pytest.raises(SecurityError):
        apply(chat, tools=[{"type": "function"}], tokenize=False)


@pytest.mark.parametrize(
    ("added", "changes", "ends"),
    [
        (["<|end_of_text|>", "<x>", "<|eot_id|>"], {"eos_token_id": 259}, [259, 257]),
        (["<a>", "<b>", "<c>"], {"eot_token_id": 258, "eom_token_id": 259}, [258, 259]),
        (["<|end|>", "</s>"], {}, [257, 258]),
        (["<|end|>", "<|return|>", "<|call|>"], {"eot_token_id": 257}, [258, 259]),  # gpt-oss
        (["</s>"], {"token_type": [NORMAL] * 258}, []),
        ([], {"model": "none", "eos_token_id": 7}, [7]),
    ],
)
def test_the_end_tokens_are_those_stated_and_those_known_by_name(added, changes, ends):
    assert end_token_ids(small(dict.fromkeys(added, CONTROL), **changes)) == ends


@pytest.mark.parametrize("values", [{}, small(model="none"), small(model="no_vocab", tokens=[])])
def test_a_file_may_have_no_tokenizer(values):
    assert tokenizer_of(values) is None


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model": "rwkv"}, "model 'rwkv' is not supported; set the option tokenizer"),
        ({"pre": "default"}, "pre 'default' is not supported; set the option tokenizer"),
        ({"pre": None}, "pre is missing; set the option tokenizer"),
        ({"pre": ["gpt-2"]}, "pre must be str, not list"),
        ({"tokens": "ab"}, "tokens must be list, not str"),
        ({"tokens": [*BYTES, 1]}, "tokens must hold str, not int"),
        ({"tokens": [*BYTES, "a"]}, "has 'a' twice"),
        ({"tokens": [*BYTES, "\ud800"], "merges": []}, "does not load"),
        ({"token_type": [NORMAL]}, "has 1 entries for 257 tokens"),
        ({"token_type": [9] * 257}, "unknown type 9"),
        ({"merges": None}, "no tokenizer.ggml.merges"),
        ({"merges": ["ab"]}, "'ab', which makes no token"),
        ({"merges": ["ab ab"]}, "'ab ab', which makes no token"),
        ({"tokens": [*BYTES, "abc"], "merges": ["ab c"]}, "`ab` out of vocabulary"),
        ({"eos_token_id": 257}, "eos_token_id is 257, but it has 257 tokens"),
        ({"bos_token_id": -1}, "bos_token_id is -1"),
        ({"add_bos_token": "yes"}, "add_bos_token must be bool"),
        ({"model": "llama"}, "no tokenizer.ggml.scores"),
        ({"model": "llama", "scores": [0.0]}, "scores has 1 entries"),
    ],
)
def test_an_unknown_or_damaged_tokenizer_is_refused_with_the_cause(changes, cause):
    with pytest.raises(InputError, match=cause):
        tokenizer_of(small(**changes))
