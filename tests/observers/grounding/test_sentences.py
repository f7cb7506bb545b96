"""Where sentences start and end, and what counts as code."""

import sys

import pytest
import sentencex
from markdown_it import MarkdownIt

from eaacd_vllm.observers.grounding.redaction import Redactor
from eaacd_vllm.observers.grounding.sentences import Splitter, split, split_document


def streamed(text):
    splitter = Splitter()
    return [each for letter in text for each in splitter.feed(letter)] + splitter.finish()


def described(text, sentences):
    return [(s.kind, text[s.start : s.end], s.lead and text[slice(*s.lead)]) for s in sentences]


@pytest.mark.parametrize(
    "parts",
    [
        ["It costs $3.50 at shop.example.com.", " ", "Ask Dr. Rao, e.g. at 5 p.m. today!"],
        ["Do this:", "\n\n", "1. Open it.", " ", "Then wait.", "\n", "2. Close it", "\n"],
        ["- apples", "\n  ", "* pears", "\n", "a. plums", "\n\n---\n", "### 2. Next steps"],
        ["**1. Sign in.**", " ", "Use *your* name.", " ", "`x.y` works."],
        ['He said "go."', " ", '"Why?" she asked.', " ", "(It is late.)", " ", "Fine."],
        ["No.", " ", "A refund costs 9.", " ", "No.", " ", "Refunds are in box No. 5 today."],
        ["Take Plan B.", " ", "It is by Acme Inc.", " ", "They ship in the U.S.", " ", "We do."],
        ["Bring the box, etc.", " ", "Kettles weigh approx. 2 kg.", " ", "Toasters do not."],
        ["Buy the Pro.", " ", "Kettles ship at 6 P.M.", " ", "Ann J. Lee packs them."],
        ["Well . . . maybe [...] not....", " ", "Ask at Yahoo! or here."],
        ["1) Open it", " ", "2) Go to step 3.", " ", "Wait."],
        ["Choose plan B\xa0.", " ", "It is \ud800 cheap\u3000.", "\u2003", "Yes"],
        ["Er kommt am 5. Oktober.", " ", "Das gilt z. B. für Kunden bzw. Firmen."],
        ["La Sra. López llega hoy.", " ", "Véase la pág. 5 del manual."],
        ["你好。", "他说：“可以退货！”", "价格是3.5元？", "可以。", "30天"],
        ["यह ठीक है।", " ", "वह नहीं।"],
        ["It is big.[1, 2]", " ", "It is red [2].", " ", "Yes. [^3]", " ", "So. [1], [doc2]"],
        ["Yes. [1](https://a.example/b)", " ", "So. (Source: the FAQ)", " ", "Go.【4†faq】"],
        ["It is.\\ue202turn0file1", " ", "So. \ue202turn0file2", " ", "[Ask](u) us."],
        ["Done.", "\r\n", "Bye.", "\r", "```a``` is inline."],
        ["✅", "\n\n", "$$$", "\n\n", "77.", "\n\n    ", "Indented.", "\n\n", '[a]: u "A title"'],
        ["<p title='Free'>", "\n", "```", "\n", "HTML has no fences.", "\n", "```"],
    ],
)
def test_sentences_come_out_as_a_reader_expects(parts):
    text = "".join(parts)
    expected = [part for part in parts if not part[0].isspace()]
    assert [text[start:end] for start, end, *_ in split(text)] == expected
    assert streamed(text) == split(text)


def test_a_sentence_is_out_at_the_next_letter_or_after_an_abbreviation_the_next_word():
    splitter = Splitter()
    chunks = ("It is sound. ", "A", "sk Acme Inc. They", " ", "know", "\n")
    assert [len(splitter.feed(chunk)) for chunk in chunks] == [0, 1, 0, 1, 0, 1]


def test_items_and_rows_know_what_leads_into_them():
    text = (
        "# Plans\nWe have:\n- Basic\n  - Cheap. Slow.\n- Pro\n\n| A. Go | B |\n|-|-|\n| C. Do | D |"
    )
    assert described(text, split(text + "\n\nThat is all.\n- Bye")[:-2]) == [
        ("heading", "# Plans", None),
        ("prose", "We have:", None),
        ("item", "- Basic", "We have:"),
        ("item", "- Cheap.", "- Basic"),
        ("item", "Slow.", "- Basic"),
        ("item", "- Pro", "We have:"),
        ("row", "| A. Go | B |", None),
        ("row", "| C. Do | D |", "| A. Go | B |"),
    ]
    assert split("That is all.\n- Bye")[-1].lead is None


@pytest.mark.parametrize(
    ("text", "code", "judged"),
    [
        ("Run:\n```py\nx. Y\n\n```\nDone.", ["```py\nx. Y\n\n```"], ["Run:", "Done."]),
        ("```\nx\n```\n~~~json\n{}\n~~~", ["```\nx\n```", "~~~json\n{}\n~~~"], []),
        ("- ```sh\n  ls\n  ```\nAfter.", ["- ```sh\n  ls\n  ```"], ["After."]),
        ("> ```\n> ls\n> ```\n> After.", ["```\n> ls\n> ```"], ["After."]),
        ("```sh It is free\nls\n```", ["ls\n```"], ["sh It is free"]),
        ("```Markdown\nOne. Two.\n```\n```txt\nThree.\n```", [], ["One.", "Two.", "Three."]),
        ("# Title\n~~~~~~~\nNever closed.\n~~~", [], ["# Title", "Never closed.", "~~~"]),
        ("- ```\n  Cut off.\nBy this.\n```", [], ["Cut off.", "By this."]),
        ("Say ```\nThis.\n```", [], ["Say ```", "This."]),
        ("-\n\n  ```\nls\n```", ["```\nls\n```"], []),
        ("> " * 9 + "Deep.\n\n```\nls\n```", [], ["> " * 9 + "Deep.", "```", "ls", "```"]),
    ],
)
def test_only_a_closed_fence_that_is_not_text_is_code(text, code, judged):
    found = described(text, streamed(text))
    assert [words for kind, words, _ in found if kind == "code"] == code
    assert [words for kind, words, _ in found if kind != "code"] == judged


def test_a_source_may_be_wrapped_and_its_code_is_split():
    text = (
        "# Post\nparcels ship on\r\nevery day. Hi.\n```\nOne. Two.\n```\na | b\n-|-\nc | d\ne | f"
    )
    assert described(text, split_document(text)) == [
        ("heading", "# Post", None),
        ("prose", "parcels ship on\r\nevery day.", None),
        *(("prose", words, None) for words in ("Hi.", "One.", "Two.")),
        ("row", "a | b", None),
        *(("row", words, "a | b") for words in ("c | d", "e | f")),
    ]


def test_a_panic_in_sentencex_only_ends_a_sentence(monkeypatch):
    def panic(language, text):
        raise BaseException("as a panic in Rust is")

    monkeypatch.setattr(sentencex, "segment", panic)
    assert [sentence[:2] for sentence in split("It is. So it is.")] == [(0, 6), (7, 16)]


def work_to_stream(text, monkeypatch):
    """The calls that are made, and the characters that the two libraries are given."""
    work, redactor = [0], Redactor()

    def counting(function):
        def counted(first, text):
            work[0] += len(text)
            return function(first, text)

        return counted

    def count_call(*_):
        work[0] += 1

    with monkeypatch.context() as patch:
        patch.setattr(sentencex, "segment", counting(sentencex.segment))
        patch.setattr(MarkdownIt, "parse", counting(MarkdownIt.parse))
        sys.setprofile(count_call)
        try:
            for at in (*range(0, len(text), 8), None):
                for each in redactor.finish() if at is None else redactor.feed(text[at : at + 8]):
                    redactor.decide("7" not in text[each.start : each.end])
        finally:
            sys.setprofile(None)
    return work[0]


@pytest.mark.parametrize(
    ("first", "repeated"),
    [
        ("It is.", "*"),
        ("", "1."),
        ("", "> - "),
        ("", "word "),
        ("", "*It is 7. "),
        ("```\n", "<{}> 7.\n"),
        ("- a\n", "  - [{}] b\n"),
        ("a | b\n-|-\n", "{} | 7\n"),
    ],
)
def test_work_is_linear(monkeypatch, first, repeated):
    short, long = (
        work_to_stream(first + "".join(map(repeated.format, range(100, end))), monkeypatch)
        for end in (200, 500)
    )
    assert long < 4.5 * short
