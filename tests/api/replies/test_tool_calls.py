"""A tool call that `decline` held back, and then released, still reaches the client."""

import functools
import json

import anthropic
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.parser import ParserManager
from vllm.tool_parsers import ToolParserManager

from tests.support.call_formats import ARGUMENTS, CALLS, DEEPSEEK_V3
from tests.support.risk import events

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "look", "parameters": SCHEMA}}]
MESSAGES = [{"role": "user", "content": "Where?"}]
CALL = "look", json.loads(ARGUMENTS)
JUDGED, EXEMPT = {"risk_tool_calls": "judge"}, {}  # calls pass by default
ACCEPTED = JUDGED | {"risk_threshold": 1}
UNTRIED = {
    "beam": "it reads a template from its model's own tokenizer",
    "hf": "it reads a template from its model's own tokenizer",
    "cohere_command3": "it needs the cohere_melody package",
    "cohere_command4": "it needs the cohere_melody package",
    "minimax_m3": "call_formats.py lacks its format",
    "openai": "it needs the vocabulary of gpt-oss",
    "phi4_mini_json": "it streams no calls",
}
each_way = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def chat(client, bot, xargs, stream):
    body = {"model": bot.model, "messages": MESSAGES, "tools": TOOLS, "temperature": 0}
    body["extra_body"] = {"vllm_xargs": xargs}
    if not stream:
        return client.chat.completions.create(**body).choices[0]
    state = ChatCompletionStreamState()
    for chunk in client.chat.completions.create(**body, stream=True):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot.choices[0]


@each_way
@pytest.mark.parametrize("options", [ACCEPTED, EXEMPT], ids=["accepted", "exempt"])
def test_the_call_arrives(client, bot, saying, options, stream):
    choice = chat(client, bot, saying(DEEPSEEK_V3) | options, stream)
    (call,) = choice.message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == CALL
    assert choice.finish_reason == "tool_calls"
    assert (choice.message if stream else choice).abstain is False


@each_way
@pytest.mark.parametrize(
    ("text", "options"), [(DEEPSEEK_V3, JUDGED), (f"It is 30 days.{DEEPSEEK_V3}", EXEMPT)]
)
def test_only_a_turn_of_calls_alone_is_exempt_and_not_under_judge(
    client, bot, saying, text, options, stream
):
    choice = chat(client, bot, saying(text) | options, stream)
    assert (choice.finish_reason, choice.message.content) == ("content_filter", "I don't know.")
    assert not choice.message.tool_calls


@each_way
def test_an_exempt_call_on_the_responses_route(client, bot, saying, stream):
    tools = [{"type": "function", "name": "look", "parameters": SCHEMA, "strict": False}]
    body = {"model": bot.model, "input": "Where?", "tools": tools, "store": False}
    extra = {"vllm_xargs": saying(DEEPSEEK_V3) | EXEMPT}
    response = client.responses.create(**body, stream=stream, extra_body=extra)
    if stream:
        response = [*response][-1].response
    (call,) = (item for item in response.output if item.type == "function_call")
    assert (call.name, json.loads(call.arguments)) == CALL


def test_an_exempt_call_on_the_messages_route(bot, saying):
    http = anthropic.DefaultHttpxClient(trust_env=False)
    messages = anthropic.Anthropic(base_url=bot.url, api_key="none", http_client=http).messages
    body = {"model": bot.model, "messages": MESSAGES, "max_tokens": 99}
    body["tools"] = [{"name": "look", "input_schema": SCHEMA}]
    with messages.stream(**body, extra_body={"vllm_xargs": saying(DEEPSEEK_V3) | EXEMPT}) as stream:
        streamed = stream.get_final_message()
    assert [(b.name, b.input) for b in streamed.content if b.type == "tool_use"] == [CALL]


@pytest.fixture(scope="module")
def released(bot, saying):
    """The deltas of a held stream, before any parser sees them."""

    def deltas(text):
        body = {"max_tokens": 300, "return_token_ids": True, "vllm_xargs": saying(text) | ACCEPTED}
        choices = (e["choices"][0] for e in events(bot, "/v1/completions", prompt="A", **body))
        return [(choice["text"], choice["token_ids"]) for choice in choices]

    return functools.cache(deltas)


def parsed(name, tokenizer, deltas):
    request = ChatCompletionRequest(messages=[], tools=TOOLS, tool_choice="auto")
    parser = ParserManager.get_parser(name, enable_auto_tools=True)(tokenizer, request.tools)
    messages = [
        parser.parse_delta(text, tokens, request, [1], finished=index == len(deltas) - 1)
        for index, (text, tokens) in enumerate(deltas)
    ]
    parts = [call.function for each in messages if each for call in each.tool_calls]
    name, arguments = (
        "".join(getattr(part, key, None) or "" for part in parts) for key in ("name", "arguments")
    )
    return name, arguments.replace(" ", "")


@pytest.mark.parametrize("name", sorted({*ToolParserManager.list_registered()} - {*UNTRIED}))
def test_every_parser_finds_the_released_call(tokenizer, released, name):
    def as_generated(text):
        return [(tokenizer.decode([token]), [token]) for token in tokenizer.encode(text)]

    expected = "look", ARGUMENTS.replace(" ", "")
    own = next((c for c in CALLS if parsed(name, tokenizer, as_generated(c)) == expected), None)
    assert own, "call_formats.py lacks this parser's format"
    assert [len(tokens) for _, tokens in released(own)] == [1] * (len(as_generated(own)) + 1)
    assert parsed(name, tokenizer, released(own)) == expected


def test_a_call_in_one_delta_would_be_lost(tokenizer):
    whole = DEEPSEEK_V3, tokenizer.encode(DEEPSEEK_V3)
    assert parsed("deepseek_v3", tokenizer, [whole]) == ("", "")
