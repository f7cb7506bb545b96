"""Marking a passage, against the offsets that tokenizers report while they encode."""

import json
import re

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers
from vllm.tokenizers.hf import get_cached_tokenizer

from eaacd_vllm.api.requests.passages import find
from eaacd_vllm.errors import UserError

WORDS = [
    "the",
    "tower",
    "aa",
    "a",
    " ",
    " ",
    "\n",
    "é",
    "東京",
    "塔",
    "मंदिर",
    "برج",
    "🗼",
    "\ufffd",
]


def trained(pre_tokenizer, alphabet, fallback):
    tokenizer = Tokenizer(models.BPE(byte_fallback=bool(fallback)))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.NFKC(), pre_tokenizer
    trainer = trainers.BpeTrainer(vocab_size=len(alphabet) + 30, initial_alphabet=alphabet)
    tokenizer.train_from_iterator([a + b for a in WORDS[:10] for b in WORDS[:10]], trainer)
    saved = json.loads(tokenizer.to_str())
    vocab = saved["model"]["vocab"]
    vocab |= {piece: len(vocab) + index for index, piece in enumerate(fallback)}
    tokenizer = Tokenizer.from_str(json.dumps(saved))
    tokenizer.add_special_tokens(["<｜end of turn｜>"])
    return get_cached_tokenizer(transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer))


@pytest.fixture(scope="module", params=["byte-level", "sentencepiece"])
def tokenizer(request):
    if request.param == "byte-level":
        splitter = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        return trained(splitter, splitter.alphabet(), [])
    return trained(pre_tokenizers.Metaspace(), [], [f"<0x{byte:02X}>" for byte in range(256)])


def marked(tokens, tokenizer=None, passage=None, tag=None, spans=None):
    return find(tokens, tokenizer, passage=passage, tag=tag, spans=spans).marked


def check(tokenizer, prompt, expected, **way):
    """`way` marks exactly the tokens that overlap an occurrence of an `expected` text."""
    encoded = tokenizer(prompt, return_offsets_mapping=True)
    starts = ((t, m.start()) for t in expected for m in re.finditer(f"(?={re.escape(t)})", prompt))
    characters = {at for text, start in starts for at in range(start, start + len(text))}
    overlap = [i for i, o in enumerate(encoded.offset_mapping) if characters & set(range(*o))]
    spans = marked(encoded.input_ids, tokenizer, **way)
    assert [at for span in spans for at in range(*span)] == overlap
    assert all(one[1] < next_[0] for one, next_ in zip(spans, spans[1:], strict=False))


@settings(max_examples=150, derandomize=True, deadline=None)
@given(words=st.lists(st.sampled_from(WORDS), min_size=1, max_size=20), data=st.data())
def test_every_token_that_overlaps_an_occurrence_is_marked(tokenizer, words, data):
    text = "".join(words)
    cuts = data.draw(st.lists(st.slices(len(text)), min_size=1, max_size=4))
    passages = [part for cut in cuts if (part := text[cut.start : cut.stop]).strip()] or ["?"]
    check(tokenizer, f"Q{text}?", passages, passage=passages)


QUOTED = 'the "tower"\nof 東京'


@pytest.mark.parametrize(
    ("passage", "rendered"),
    [
        (QUOTED, json.dumps(QUOTED)[1:-1]),
        (QUOTED, json.dumps(QUOTED, ensure_ascii=False)[1:-1]),
        (QUOTED, json.dumps(json.dumps(QUOTED)[1:-1])[1:-1]),
        (f"\n {QUOTED}\n", QUOTED),
        ("cafe\u0301 ｔｏｗｅｒ", "café tower"),
    ],
)
def test_a_passage_is_found_escaped_trimmed_or_normalised(tokenizer, passage, rendered):
    check(tokenizer, f"Q:<｜end of turn｜>[{rendered}]?", [rendered], passage=passage)


@pytest.mark.parametrize(
    "rendered",
    [
        r"Tom \u0026 Jo's \u003cb\u003e a/b",
        r"Tom & Jo's <b> a\/b",
        r"Tom \u0026 Jo\u0027s \u003Cb\u003E a/b",
        r"Tom \\u0026 Jo's \\u003cb\\u003e a/b",
    ],
    ids=["Go", "PHP", ".NET", "Go, quoted by a template"],
)
def test_a_passage_is_found_in_any_writers_json(tokenizer, rendered):
    check(tokenizer, f'Q:{{"text":"{rendered}"}}?', [rendered], passage="Tom & Jo's <b> a/b")


@pytest.mark.parametrize("blank", [" ", "\t", "\n "])
def test_a_blank_passage_marks_nothing(tokenizer, blank):
    check(tokenizer, "Q: the\ttower\n of a 塔?", ["塔"], passage=[blank, "塔"])


def test_each_span_of_tokens_is_a_passage(tokenizer):
    tokens = tokenizer.encode("Q:🗼, مندر and 🗼?")
    spans = [edge for span in marked(tokens, tokenizer, passage=["مندر", "🗼"]) for edge in span]
    found = find(tokens, tokenizer, spans=spans).passages
    assert [each["text"].strip() for each in found] == ["🗼", "مندر", "🗼"]


@pytest.mark.parametrize(
    "prompt",
    [
        """Q<doc id="refunds" title='Q&amp;A' lang=en>塔</doc><doc>é</doc>""",
        r"""Q\u003cdoc id=\"refunds\" title=\"Q\u0026A\"\u003e塔</doc><doc>é</doc>""",
    ],
)
def test_a_tags_attributes_are_read(tokenizer, prompt):
    check(tokenizer, prompt, ["塔", "é"], tag="doc")
    found = find(tokenizer.encode(prompt), tokenizer, tag="doc").passages
    assert found == [{"text": "塔", "id": "refunds", "title": "Q&A"}, {"text": "é"}]


def test_an_unclosed_tag_is_text(tokenizer):
    tokens = tokenizer.encode("Q<doc>塔</doc> What does <doc> mean?")
    (found,) = find(tokens, tokenizer, tag="doc").passages
    assert found["text"] == "塔"


@pytest.mark.parametrize(
    ("prompt", "way"),
    [
        ("the tower", {"spans": [0, 1]}),
        ("tower</doc><doc>塔</doc>", {"tag": "doc"}),
        ("<doc>塔</doc><doc>tower", {"tag": "doc"}),
    ],
)
def test_a_cut_prompt_whose_marks_may_have_moved_is_refused(tokenizer, prompt, way):
    assert find(tokenizer.encode(prompt), tokenizer, **way).marked
    with pytest.raises(UserError, match="truncate_prompt_tokens"):
        find(tokenizer.encode(prompt), tokenizer, **way, lost="head")


def test_a_passage_is_marked_both_as_given_and_escaped(tokenizer):
    escaped = json.dumps(QUOTED)[1:-1]
    check(tokenizer, f"Q:{QUOTED}, [{escaped}]", [QUOTED, escaped], passage=QUOTED)


@pytest.mark.parametrize(
    ("prompt", "inside"),
    [
        ("Q<doc>東京</doc>, <doc>🗼 tower</doc>?", ["東京", "🗼 tower"]),
        ("Q<doc>塔<doc>é</doc>塔</doc>", ["塔<doc>é</doc>塔"]),
        ("Q<doc>塔</doc>é</doc>?", ["塔</doc>é"]),
        ("Q</doc><doc></doc><docs>塔</docs>", []),
        (r"Q\u003cdoc\u003e塔\u003c/doc\u003e <doc>é<\/doc>", ["塔", "é"]),
    ],
)
def test_tags(tokenizer, prompt, inside):
    check(tokenizer, prompt, inside, tag="doc")


def test_tokens_need_not_be_the_tokenizers_own_choice(tokenizer):
    letters = tokenizer.convert_tokens_to_ids(list("thetower"))
    assert marked([10**6, -1, *letters], tokenizer, passage="tower") == [(5, 10)]


def test_spans_are_merged_and_need_no_tokenizer():
    assert marked(range(9), spans=[0, 2, 2, 4, 8, 9]) == [(0, 4), (8, 9)]


@pytest.mark.parametrize(
    ("way", "cause"),
    [
        ({"passage": ["tower", "moat"]}, "'moat' is not in the rendered prompt"),
        ({"passage": "tower" * 1000}, "many times as long"),
        ({"passage": "\ud83d"}, "half a character"),
        ({"passage": [str(number) for number in range(2000)]}, "the most is 1,024"),
        ({"passage": ["a" * length for length in range(1, 10)]}, "each is the end of the next"),
        ({"spans": [1, 2, 3]}, "pairs"),
        ({"spans": [-1, 2]}, "out of range"),
        ({"spans": [1, 500]}, "out of range"),
        ({"spans": [2, 2]}, "out of order"),
        ({"spans": [1, 4, 3, 5]}, "out of order"),
    ],
)
def test_refusals_name_their_cause(tokenizer, way, cause):
    with pytest.raises(UserError, match=cause):
        marked(tokenizer.encode("Read the <doc> tags: <doc>the tower</doc>"), tokenizer, **way)


def test_text_cannot_be_marked_without_a_tokenizer():
    with pytest.raises(UserError, match="use passage_tokens"):
        marked([1, 2], passage="a")


def test_a_repetitive_prompt_is_marked_whole(tokenizer):
    """A search that starts afresh at each occurrence would compare 10**10 bytes."""
    tokens = tokenizer.convert_tokens_to_ids(["a"]) * 200_000
    assert marked(tokens, tokenizer, passage=["a" * 100_000, "aaa"]) == [(0, 200_000)]
