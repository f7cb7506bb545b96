"""What the checker's model is given to read: claims with their context, and evidence."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from eaacd_vllm.observers.grounding.checker import Claim
from eaacd_vllm.observers.grounding.checker.claims import claim_of
from eaacd_vllm.observers.grounding.checker.evidence import MAX_QUOTE, Index
from eaacd_vllm.observers.grounding.sentences import split

QUESTION = "Pensioners get 50% off, right?"


def last_claim(answer, question=QUESTION):
    *_, previous, last = None, *split(answer)
    return claim_of(answer, last, previous, question)


def find(sources, text, words=30):
    return Index(sources).find(Claim(text), words, lambda text: len(text.split()))


def quoted(sources, text):
    return [sources[source][start:end] for source, start, end in find(sources, text).quotes]


@pytest.mark.parametrize(
    ("answer", "claim"),
    [
        ("Yes, that's correct.", Claim("Yes, that's correct.", QUESTION)),
        ("Hello! **No**, they don't.", Claim("No, they don't.", QUESTION)),
        ("Of course!", Claim("Of course!", QUESTION)),
        ("Sí, es correcto.", Claim("Sí, es correcto.", QUESTION)),
        ("Nein, leider nicht.", Claim("Nein, leider nicht.", QUESTION)),
        ("Yes, pensioners get 50% off.", Claim("Yes, pensioners get 50% off.")),
        ("Yes, it's free.", Claim("Yes, it's free.")),
        ("Take the Pro plan. It costs $9.", Claim("It costs $9.", "Take the Pro plan.")),
        ("Take the Pro plan. Refunds are slow.", Claim("Refunds are slow.")),
        ("You cannot return:\n\n1. hats\n2. **socks** [1]", Claim("socks", "You cannot return:")),
        ("| Plan | Price |\n|---|---|\n| Pro | $9 |", Claim("Plan: Pro, Price: $9.")),
    ],
)
def test_a_sentence_gets_the_context_that_it_leans_on(answer, claim):
    assert last_claim(answer) == claim


def test_of_course_is_only_a_courtesy_after_an_open_question():
    assert last_claim("Of course!", "How do I pay?") == Claim("Of course!")


def test_the_best_match_is_quoted_and_a_second_only_for_other_words():
    sources = ["We open at nine. Refunds take five days.", "Shoes can be returned by post."]
    assert quoted(sources, "A refund takes days.") == ["Refunds take five days."]
    assert len(quoted(sources, "Return shoes by post, and refunds take five days.")) == 2
    assert quoted(sources, "Hello!") == quoted(["", " "], "Anything.") == []
    assert quoted(["We ship on\nevery Monday. Hi."], "We ship.") == ["We ship on\nevery Monday."]
    assert quoted(["营业时间是九点。退款需要五天。"], "退款要五天") == ["退款需要五天。"]


def test_evidence_keeps_the_sources_order_and_its_budget():
    source = "Hats are red. " * 50 + "Refunds take five days. " + "Socks are blue. " * 50
    text = find([source, "Vouchers are posted."], "Vouchers or refunds take five days.", 13).text
    assert text == "Hats are red. Refunds take five days. Socks are blue. Vouchers are posted."


def test_a_row_is_read_with_its_header_and_an_item_with_its_lead_in():
    source = "# Plans\n\n| Plan | Price |\n|---|---|\n| Basic | $5 |\n| Pro | $9 |\n\n"
    source += "We never sell:\n- hats\n- socks\n"
    assert find([source], "Pro is $9").quoted == "Plans. Plan: Pro, Price: $9."
    assert quoted([source], "Pro is $9") == ["| Pro | $9 |"]
    assert find([source], "socks").quoted == "We never sell: socks."


@pytest.mark.parametrize("written", [json.dumps, repr, lambda x: json.dumps(x, indent=2)])
def test_json_is_read_by_its_fields(written):
    items = [{"name": "Café {lamp}", "unit_price": 24}, {"name": "Bulb", "unit_price": 3}]
    source = written({"order": {"status": "sent", "items": items}})
    assert find([source], "A lamp is 24").quoted == "order items: name: Café lamp, unit price: 24."
    (quote,) = quoted([source], "The bulb")
    assert "Bulb" in quote and "24" not in quote


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.sampled_from(["", '{"', "| a |\n|-|\n"]), st.text("ab {}[]\"'\\:,|.\n#-u0", max_size=30))
def test_any_source_gives_quotes_of_the_stated_length(opening, text):
    source = opening + text * 60
    for _, start, end in find([source], f"a b ab {text}").quotes:
        assert 0 <= start < end <= min(len(source), start + MAX_QUOTE)
