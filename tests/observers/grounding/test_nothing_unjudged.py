"""Plants an invention in an answer, and looks for it in every field that the client gets."""

import contextlib
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.observers.grounding.asking import ask
from tests.support.answers import write_answer
from tests.support.call_formats import CALLS, THOUGHTS
from tests.support.redacting import left

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "look", "parameters": SCHEMA}}]
INVENTED, SOUND = "It is 7.", "We ship."
SCORED = {"logprobs": True, "top_logprobs": 0, "return_token_ids": True, "max_tokens": 600}
STOP = {"stop": ["never said"]}  # which makes vLLM hold text back
WAYS = [(stream, stops) for stream in (False, True) for stops in (False, True)]
THINKING = {"chat_template_kwargs": {"thinking": True, "enable_thinking": True}}


def concurrently(function, cases):
    with ThreadPoolExecutor(32) as pool:
        return dict(zip(cases, pool.map(function, cases), strict=True))


def messages(reply):
    return [choice.get("message") or choice["delta"] for choice in reply.choices]


def reasoning(reply):
    return "".join(message.get("reasoning") or "" for message in messages(reply))


def called(reply):
    calls = (call for message in messages(reply) for call in message.get("tool_calls") or ())
    return "".join(call["function"].get("name") or "" for call in calls if "function" in call)


def spelled_by_tokens(reply, tokenizer):
    tokens = [token for choice in reply.choices for token in choice.get("token_ids") or ()]
    scored = [x for c in reply.choices for x in (c.get("logprobs") or {}).get("content") or ()]
    assert len(scored) == len(tokens)
    return tokenizer.decode(tokens) + "".join(each["token"] for each in scored)


def test_an_invention_never_arrives_and_both_ways_agree(bot, saying, tokenizer):
    def one(seed):
        noise = random.Random(seed)
        while len(prose := write_answer(noise).replace("= 7", "= 1")) > 300:
            pass
        thought = noise.choice(("", "Or 5?"))
        call = noise.choice(("", f"\n{CALLS[5]}"))
        options = saying(f"<think>{thought}</think>" * bool(thought) + prose + call)
        options |= {"grounding": "withhold", "withheld_text": ""}
        body = SCORED | {"tools": TOOLS, "chat_template_kwargs": {"thinking": bool(thought)}}
        body |= noise.choice(({}, STOP))
        whole = ask(bot, options, **body)
        streamed = ask(bot, options, True, **body, stream_interval=noise.choice((1, 3, 40)))
        expected = left(prose) or ("" if call else "I don't know.")
        for reply in (whole, streamed):
            assert "75" not in reply.text + spelled_by_tokens(reply, tokenizer)
            assert reply.text.strip() == expected.strip()
            assert called(reply) == "look" * bool(call)
            assert reasoning(reply) == thought or reply.text == "I don't know."
        assert whole.spelled == streamed.spelled

    concurrently(one, range(24))


def parser(tokenizer, tool=None, reasoning=None):
    """A function from a whole answer to its reasoning, content and calls."""
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.parser import ParserManager

    request = ChatCompletionRequest(messages=[], tools=TOOLS, tool_choice="auto")
    kind = ParserManager.get_parser(tool, reasoning, enable_auto_tools=True)

    def parse(text):
        new = kind(tokenizer, request.tools, chat_template_kwargs=THINKING["chat_template_kwargs"])
        return new.parse(text, request, True, tokenizer.encode(text))

    return parse


def loadable(names, answer_for):
    """An answer for each parser. One that needs its model's tokenizer or package has none."""
    answers = {}
    for name in sorted(names):
        with contextlib.suppress(Exception):
            answers[name] = answer_for(name)
    return answers


@pytest.fixture
def withheld(bot, saying, tokenizer):
    """By parser: the replies, whole and streamed, which are the same with a stop string."""

    def reply(case):
        parsers, text, stream, stops = case
        options = saying(text, parsers=[*parsers], grounding="withhold", withheld_text="")
        body = SCORED | THINKING | ({"tools": TOOLS} if parsers[0] else {})
        return ask(bot, options, stream, **body | (STOP if stops else {}))

    def replies(answers):
        found = concurrently(reply, [(*a, *way) for a in answers for way in WAYS])
        for (parsers, text, stream, _), each in found.items():
            unstopped = found[parsers, text, stream, False]
            assert (each.text, called(each)) == (unstopped.text, called(unstopped)), parsers
            assert "7" not in each.text, parsers
            if "7" not in reasoning(each):
                assert "7" not in spelled_by_tokens(each, tokenizer), parsers
        return {a: [found[*a, stream, False] for stream in (False, True)] for a in answers}

    return replies


@pytest.mark.slow
def test_under_every_tool_parser(withheld, tokenizer):
    from vllm.tool_parsers import ToolParserManager

    def answer_for(name):
        parse = parser(tokenizer, tool=name)
        for call in sorted(CALLS, key=len):
            with contextlib.suppress(Exception):  # at another parser's format
                if [each.name for each in parse(call)[2] or ()] == ["look"]:
                    return f"{SOUND} {INVENTED}\n{call}\n{INVENTED}"
        raise LookupError

    answers = loadable(ToolParserManager.list_registered(), answer_for)
    assert len(answers) >= 50
    replies = withheld([((name, ""), text) for name, text in answers.items()])
    assert sum(called(whole) == "look" for whole, _ in replies.values()) > 40
    assert sum(SOUND in whole.text for whole, _ in replies.values()) > 40


@pytest.mark.slow
def test_under_every_reasoning_parser(withheld, tokenizer):
    from vllm.reasoning import ReasoningParserManager

    def answer_for(name):
        parse = parser(tokenizer, reasoning=name)
        texts = [f"{a}Or 5?{b}{SOUND} {INVENTED} Bye.{c}" for a, b, c in THOUGHTS]
        parsed = [(parse(text), text) for text in texts]
        fitting = [(not found[0], text) for found, text in parsed if INVENTED in (found[1] or "")]
        return min(fitting, key=lambda pair: pair[0])[1]

    answers = loadable(ReasoningParserManager.list_registered(), answer_for)
    assert len(answers) >= 25
    for (parsers, _), both in withheld([(("", n), text) for n, text in answers.items()]).items():
        assert "Or 5?" in reasoning(both[0]) + both[0].text, parsers
        assert SOUND in both[0].text and "Bye." in both[0].text, parsers


@pytest.mark.parametrize(
    ("name", "answer"),
    [
        ("pythonic", f"[1] {INVENTED} {SOUND}"),
        ("hermes", f"{SOUND} <tool_call>{{oops}}</tool_call> {INVENTED}"),
    ],
)
def test_prose_that_streams_as_a_call_is_judged_in_the_whole(withheld, name, answer):
    ((whole, _),) = withheld([((name, ""), answer)]).values()
    assert SOUND in whole.text and any(each["flagged"] for each in whole.sentences)


def test_reasoning_that_a_parser_leaves_in_the_content_passes_whole(withheld):
    answer = f"Or 5? Yes.</think>\n\n{SOUND} {INVENTED}"
    (both,) = withheld([(("", "minimax_m2_append_think"), answer)]).values()
    assert [reply.text for reply in both] == [f"<think>Or 5? Yes.</think>\n\n{SOUND}"] * 2
    assert [reply.spelled for reply in both] == [[SOUND, ""]] * 2
