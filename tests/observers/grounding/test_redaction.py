"""What is left of an answer once each sentence with a 7 is dropped."""

import random
import re
from itertools import count

import pytest

from eaacd_vllm.observers.grounding.redaction import Redactor
from tests.support.answers import chunks, write_answer
from tests.support.redacting import MARKDOWN, left, less, redact, sent


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Sound. It is 7. Fine.\n", "Sound. Fine."),
        ("It is 7.\n\nSound.\r\n\r\nIt is 7.\r\n\r\nFine.\n\n", "Sound.\r\n\r\nFine."),
        ("Sound. [1] It is 7. [2]", "Sound. [1]"),
        ("Sound.\nIt is 7.\n[2]", "Sound."),
        ("Do:\n1. Open.\n2. Wait 7.\n3. Shut.", "Do:\n1. Open.\n3. Shut."),
        ("Do:\n1. Wait 7.\n2. Shut.", "Do:\n\n2. Shut."),  # only "1." may follow a paragraph
        ("- It is 7. Sound.\n- Fine.", "- Sound.\n- Fine."),
        ("- It is 7.\n    - One.\n    - Two.", "-   - One.\n    - Two."),
        ("1. Run 7:\n\n   ```\n   ls\n   ```", "1. ```\n   ls\n   ```"),
        ("Sound.\n\n77. That is the price. Pay it.\n\nFine.", "Sound.\n\nFine."),
        ("> Sound.\n>\n> It is 7.\n>\n> Fine.", "> Sound.\n>\n> Fine."),
        ("Sound.\n\n| A | 7 |\n|-|-|\n| b | c |", "Sound."),
        ("| A | B |\n|-|-|\n| b | 7 |\n| c | d |", "| A | B |\n|-|-|\n| c | d |"),
        ("A | B\n-|-\n- C | 7\n  -|-\n  d | e", "A | B\n-|-"),
        ("Sound.\n# It is 7\n---\nFine.", "Sound.\n\n---\nFine."),
        ("Sound.\n\nIt is 7\n===\nFine.", "Sound.\n\nFine."),
        ("Sound. *So. It is 7.\n===", "Sound. *So.\n==="),
        ("It is 7.\n     Sound.", "Sound."),
        ("It is 7. \x1c    \x1c*\n\nSound.", "Sound."),
        ("It is 7. # Sound. Fine.", "Fine."),
        ("Sound. **So. It is 7.** Fine.", "Sound. Fine."),
        ('Sound. [So](u "Go. It is 7") on. `It is 7. So`. Fine.', "Sound. Fine."),
        ("Sound. <b>It is 7.\nSo.</b>\nFine.", "Sound.\nFine."),
        ("*Terms apply. It is 7. Sound.", "*Terms apply. Sound."),
        ("```text\nIt is 7.\nSound.\n```", "```text\nSound.\n```"),
        ("Sound.\n```text\nIt is 7.\n```\nFine.", "Sound.\n\nFine."),
        ("``` It is 7\nx = 7\n```", "```\nx = 7\n```"),
        ("Sound. It is 7.\n```\nNever closed.", "Sound."),
        ("Sound. It is 7.\n\n<!-- Never closed.", "Sound."),
        ("Sound.\n```\nNever closed.\n\n", "Sound.\n```\nNever closed.\n\n"),
        ('It is:\n{\n "a": 1,\n "b": 7\n}', "It is:"),
        ("\n- It is 7.\n\n- So is 7.\n\n---\n[1]", ""),
    ],
)
def test_what_is_left(text, expected):
    assert left(text) == sent(redact(text)[0]) == expected


@pytest.mark.parametrize(
    "text", ['{\n "a": 1,\n\n "b": 7\n}', '[\n"a",\n"7"\n]', '[{"a": "Go. It 7']
)
def test_json_with_a_drop_is_broken_and_waits_for_its_end(text):
    redactor, sound = Redactor(), text.replace("7", "8")
    for _ in redactor.feed(sound):
        redactor.decide(True)
    assert redactor.settled == 0
    assert (redact(text)[0].is_broken, left(text)) == (True, "")
    assert (redact(sound)[0].is_broken, left(sound)) == (False, sound)


@pytest.mark.parametrize("text", ["[1] Sound.\nIt is 7.", "[Ask](u) us.\nIt is 7.", "{x} is.\n7"])
def test_a_bracket_alone_makes_no_json(text):
    assert left(text) == text.split("\n")[0]


def test_nothing_settles_before_something_is_said():
    redactor = Redactor()
    for sentence in redactor.feed("\n\n---\n[1]\n\n- It is 7.\n\n```text\nIt is 7.\n```\n\n- "):
        redactor.decide("7" not in redactor.text[sentence.start : sentence.end])
    assert (redactor.settled, redactor.dropped) == (0, [])
    redactor.feed("Sound.\n")
    redactor.decide(True)
    assert sent(redactor).endswith("\n- Sound.")


def numbered(text):
    """With a word of its own in each sound sentence, to find it by."""
    names = ("".join("abcdefghij"[int(digit)] for digit in str(n)) for n in count())
    return re.sub(
        "warranty|covered|days|refund|costs|Leeds|WORD", lambda _: f"w{next(names)}q", text
    )


def places(text, with_spans):
    """For each such word, the kinds of block, and perhaps of span, that hold it."""
    found, path = {}, []
    for block in MARKDOWN.parse(text):
        for token in block.children if with_spans and block.children else [block]:
            path = path[:-1] if token.nesting < 0 else path + [token.tag] * token.nesting
            words = re.findall("w[a-j]+q", token.content)
            found |= dict.fromkeys(words, (*path, token.type))
    return found


def check(text, rng, with_spans):
    """Returns what is left outside code."""
    whole, sentences = redact([text])
    streamed, streamed_sentences = redact(chunks(rng, text), lag=rng.randrange(3))
    assert (streamed.dropped, streamed_sentences) == (whole.dropped, sentences)

    syntax = r"(```|~~~)[ \t]*[A-Za-z][\w+#.-]*|[\s>#*_=+:|`~-]"
    assert not re.sub(syntax, "", less(text, [sentence[:2] for sentence in sentences]))
    remainder, spans = sent(whole), [whole.span_left(sentence) for sentence in sentences]
    for sentence, (start, end) in zip(sentences, spans, strict=True):
        assert remainder[start:end] in ("", text[sentence.start : sentence.end])
    if whole.dropped:
        expected = places(text, with_spans) | {"waaq": ("p", "text" if with_spans else "inline")}
        assert places(remainder + "\n\nwaaq", with_spans).items() <= expected.items()
    return less(remainder, [at for s, at in zip(sentences, spans, strict=True) if s.kind == "code"])


def test_an_invention_never_survives_and_the_rest_keeps_its_form():
    for seed in range(150):
        rng = random.Random(seed)
        text = numbered(write_answer(rng))
        assert "7" not in check(text, rng, with_spans=True), text
        assert "75" in text and "75" not in left(text) and left(text) == left(text).rstrip()


def test_a_sound_answer_is_left_as_it_is():
    for seed in range(50):
        text = write_answer(random.Random(seed), invention=None)
        assert left(text) == text


PARTS = [
    *"\n\n\n\n\n\n   \t\r-*`>[]{}.。\xa0\ud800\0",
    "\n\n",
    "    ",
    "- ",
    "1. ",
    "2. ",
    "> ",
    "# ",
]
PARTS += [
    "```",
    "~~~",
    "```text",
    "---",
    "===",
    "| a |\n|-|\n",
    "[1]",
    "[a]: b",
    "<p>",
    "<!--",
    "-->",
]
PARTS += ["WORD", "It WORD. ", "It WORD.", "It 7. ", "It 7."] * 2


def test_the_same_holds_for_scraps_of_markdown():
    for seed in range(400):
        rng = random.Random(seed)
        text = numbered("".join(rng.choices(PARTS, k=rng.randint(1, 16))))
        assert "It 7" not in check(text, rng, with_spans=False), text
