"""A request's sources, and the tags that mark them, with no server."""

import random

import pytest

from eaacd_vllm.observers.grounding.sources import gather, question_of
from eaacd_vllm.observers.grounding.tags import find_tags, names_in
from eaacd_vllm.options import Options

TAGGED = Options(passage_tag="doc")


def texts(options, **contents):
    messages = [{"role": role, "content": content} for role, content in contents.items()]
    return [source.text for source in gather(messages, options)]


@pytest.mark.parametrize(
    ("content", "passages"),
    [
        ('If a <doc> has an id (<doc id="1">), cite it. <doc id="2">Kettles.</doc>', ["Kettles."]),
        ("<doc>Write </doc> to end. Kettles.</doc> Well?", ["Write </doc> to end. Kettles."]),
        ("<doc></doc><doc> </doc><doc/>Kettles.<doc>", []),
    ],
)
def test_what_a_users_turn_marks(content, passages):
    assert texts(TAGGED, user=content) == passages


def test_neither_the_customer_nor_the_bot_is_a_source():
    said = {"system": "A <doc>B</doc> C", "user": "D", "assistant": "<doc>E</doc>", "function": "F"}
    assert texts(TAGGED, **said) == ["B", "A ", " C", "F"]


def test_a_listed_passage_is_not_also_part_of_its_message():
    messages = [{"role": "system", "content": "Été. Kettles. Bye."}]
    sources = gather(messages, Options(passage="Kettles."))
    assert [(each.text, each.offset) for each in sources] == [
        ("Kettles.", 0),
        ("Été. ", 0),
        (" Bye.", 13),
    ]


def test_passages_keep_their_numbers_past_a_blank_one():
    sources = gather([], Options(passage=["مندر", " ", "🗼"]), [{"text": "Post"}])
    named = [(each.name["passage"], each.text) for each in sources]
    assert named == [(0, "مندر"), (2, "🗼"), (3, "Post")]


def test_the_question_is_the_users_last_text():
    parts = [{"type": "image_url"}, {"type": "text", "text": "Is it?"}]
    roles = {"user": parts, "tool": "No."}
    assert question_of([{"role": role, "content": c} for role, c in roles.items()]) == "Is it?"


def test_any_text_gives_tags_that_lie_in_order():
    noise = random.Random(0)
    atoms = [
        "<doc",
        "</doc",
        ">",
        " id=",
        '"',
        "\\u003c",
        "\\ud83d",
        "doc",
        "/",
        "\\",
        "\ud800",
        " ",
    ]
    for _ in range(2000):
        text = "".join(noise.choice([*atoms, chr(noise.randrange(0x110000))]) for _ in range(30))
        pairs = find_tags(text, "doc").pairs
        edges = [at for (a, z), inner, _ in pairs for at in (a, *inner, z)]
        assert edges == sorted(edges)
        names = "".join(value for pair in pairs for value in names_in(pair.attributes).values())
        assert names == names.encode(errors="replace").decode()
