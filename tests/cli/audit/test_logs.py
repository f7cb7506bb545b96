"""What is taken for the sources, the question and the reply, in each kind of log."""

import csv
import json

import pytest

from eaacd_vllm.cli.audit import views
from eaacd_vllm.cli.audit.judging import requests_for
from eaacd_vllm.cli.audit.logs import CUT, UNKNOWN_FORMAT, LogReader
from eaacd_vllm.errors import UserError
from tests.cli.audit.chats import DATA, write_log

ARTICLE = "Kettles have a 24 month warranty. Descaling is not covered."
QUESTION, REPLY = "How long is the kettle warranty?", "The kettle warranty lasts 24 months."
PROMPTED = [ARTICLE, "Answer from the article."]
SYSTEM, ASKED = {"role": "system", "content": ARTICLE}, {"role": "user", "content": QUESTION}
SAID = {"role": "assistant", "content": REPLY}
COMPLETION = {"choices": [{"message": SAID}]}
MESSAGE = {"type": "message", "role": "assistant"}
RESPONSE = {"output": [MESSAGE | {"content": [{"type": "output_text", "text": REPLY}]}]}


def read(*paths, warn=pytest.fail, system=None, **named):
    return LogReader(named, system, None, warn).read(paths)


def seen(log, **options):
    """Each reply's sources, question and text."""
    requests = requests_for(log.replies, {}, options)
    shown = ((views.given(each), each.logged.reply) for each in requests)
    return [([text for _, text in x.sources], x.question, reply) for x, reply in shown]


@pytest.fixture
def of_rows(tmp_path):
    return lambda *rows, **how: read(write_log(tmp_path / "log.jsonl", rows), **how)


def stream(*events):
    return "".join(f"event: any\r\ndata: {json.dumps(x)}\r\n\r\n" for x in events) + "data: [DONE]"


def chunks(*deltas):
    return [{"choices": [{"index": 0, "delta": delta}]} for delta in deltas]


def parts(role, *contents):
    listed = [{"type": "text", "content": x} if isinstance(x, str) else x for x in contents]
    return {"role": role, "parts": listed}


def otlp(value):
    if isinstance(value, dict):
        return {"kvlistValue": {"values": [{"key": k, "value": otlp(v)} for k, v in value.items()]}}
    if isinstance(value, list):
        return {"arrayValue": {"values": [*map(otlp, value)]}}
    return {"stringValue": value}


VOUCHER = "We also send a 15 pound voucher."
USUAL = [(PROMPTED, QUESTION, REPLY)]
FROM_A_TOOL = [([ARTICLE], QUESTION, REPLY)]
EXPORTS = {
    "anthropic-cited-blocks.jsonl": [
        (
            *(PROMPTED, QUESTION),
            "According to the article, kettles have a 24 month warranty, but descaling is not "
            "covered.",
        )
    ],
    "anthropic-system.jsonl": USUAL,
    "anthropic-tool-result.jsonl": [
        (
            ["Toasters ship within 3 days.", "Parcel is at depot 47.", "Arrives on the 19th."],
            "<doc>[source 1]</doc> Where is order 5512 and when do toasters ship?",
            "Your parcel is at depot 47. It arrives on the 19th.",
        )
    ],
    "deepeval-both-contexts.json": [(["Toasters ship within 3 days."], QUESTION, REPLY)],
    "failed-request.jsonl": USUAL,
    "langfuse-multi-turn.jsonl": [(PROMPTED, "Really?", "Yes, a 75 pound voucher.")],
    "langfuse-tool-turn.jsonl": FROM_A_TOOL,
    "langfuse-with-tools.jsonl": USUAL,
    "langsmith-llm-run.jsonl": USUAL,
    "legacy-function-role.jsonl": FROM_A_TOOL,
    "litellm-spendlogs.jsonl": [*USUAL, (PROMPTED, QUESTION, VOUCHER)],
    "mixed-chat-and-responses.jsonl": [*USUAL, (PROMPTED, QUESTION, VOUCHER)],
    "openai-responses.jsonl": USUAL,
    "otel-spans.jsonl": USUAL,
    "sharegpt.json": FROM_A_TOOL,
    "think-in-content.jsonl": USUAL,
}


@pytest.mark.parametrize("name", EXPORTS)
def test_other_tools_exports(name):
    log = read(DATA / "logs" / name, warn=print)
    assert seen(log, passage_tag="doc") == EXPORTS[name]
    assert not any(each.fault for each in log.replies)


CHAT = {"messages": [SYSTEM, ASKED]}
DELTAS = {"role": "assistant"}, {"content": REPLY[:9]}, {"content": REPLY[9:]}, {}
SPAN = {
    "gen_ai.system": "openai",
    "gen_ai.system_instructions": [{"type": "text", "content": ARTICLE}],
    "gen_ai.input.messages": [parts("user", QUESTION)],
    "gen_ai.output.messages": [parts("assistant", {"type": "reasoning", "content": "Hm."}, REPLY)],
}
LAYOUTS = {
    "chat": {"messages": [SYSTEM, ASKED, SAID]},
    "chat that goes on": {"messages": [SYSTEM, ASKED, SAID, {"role": "user", "content": "Ta."}]},
    "chat and an answer": {"messages": [SYSTEM, ASKED, SAID], "answer": "2 years"},
    "chat and its search": {"messages": [SYSTEM, ASKED, SAID], "query": "kettle", "answer": "2"},
    "chat and an output": {"messages": [SYSTEM, ASKED, SAID], "output": "solved"},
    "chat and a null output": {"messages": [SYSTEM, ASKED, SAID], "output": None},
    "chat and an expected one": CHAT
    | {"expected_output": [ASKED | {"role": "ai"}], "output": REPLY},
    "cased": {"messages": [m | {"role": f" {m['role'].title()}"} for m in (SYSTEM, ASKED, SAID)]},
    "strings": {"request": json.dumps(CHAT), "response": json.dumps(COMPLETION)},
    "printed by Python": {"request": repr(CHAT), "response": repr(COMPLETION | {"usage": None})},
    "batch": {"body": CHAT, "response": {"status_code": 200, "body": COMPLETION}},
    "text": CHAT | {"response": REPLY},
    "text in an object": {"inputs": CHAT, "outputs": {"answer": REPLY}},
    "column": {"messages": [ASKED], "response": REPLY, "contexts": [ARTICLE]},
    "documents": {"messages": [ASKED, SAID], "documents": [{"title": "A", "text": ARTICLE}]},
    "own passage": {"messages": [ASKED, SAID], "vllm_xargs": {"passage": ARTICLE}},
    "table": {"question": QUESTION, "passages": str([ARTICLE]), "reply": REPLY},
    "history": {"history": [SYSTEM, SAID | {"content": "Hi."}], "query": QUESTION, "reply": REPLY},
    "wrapped": {"data": [{"spans": [{"name": "search"}, {"input": CHAT, "output": SAID}]}]},
    "an agent's state": {
        "inputs": {"messages": [ASKED]},
        "outputs": {"messages": [ASKED, SYSTEM, SAID]},
    },
    "typed messages": {
        "inputs": {"messages": [[{"type": "system", "data": {"content": ARTICLE}}, ASKED]]},
        "output": {"id": ["langchain", "AIMessage"], "type": "any", "kwargs": {"content": REPLY}},
    },
    "chunks": CHAT | {"response": chunks(*DELTAS)},
    "chat stream": CHAT | {"response": stream(*chunks(*DELTAS))},
    "Anthropic stream": CHAT
    | {
        "response": stream(
            {"type": "message_start", "message": MESSAGE | {"content": []}},
            {"type": "content_block_delta", "delta": {"type": "thinking_delta", "thinking": "Hm."}},
            *(
                {"type": "content_block_delta", "delta": {"text": x}}
                for x in (REPLY[:9], REPLY[9:])
            ),
            {"type": "message_delta", "delta": {"stop_reason": "end_turn"}},
        )
    },
    "Responses stream": CHAT
    | {
        "response": stream(
            {"type": "response.reasoning_text.delta", "delta": "Hm."},
            *({"type": "response.output_text.delta", "delta": x} for x in (REPLY[:9], REPLY[9:])),
            {"type": "response.completed", "response": RESPONSE},
        )
    },
    "Responses text": {
        "request": {"instructions": ARTICLE, "input": QUESTION},
        "response": RESPONSE,
    },
    "Responses tool": {
        "input": [
            *(ASKED, {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm."}]}),
            {"type": "function_call", "name": "find", "arguments": "{}"},
            {"type": "function_call_output", "output": ARTICLE},
        ],
        "response": RESPONSE,
    },
    "Anthropic blocks": {
        "request": {"system": [{"type": "text", "text": ARTICLE}], "messages": [ASKED]},
        "response": [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": REPLY}],
    },
    "Anthropic document": {
        "messages": [
            {
                "role": "user",
                "content": [
                    {"type": "document", "source": {"type": "text", "data": ARTICLE}},
                    {"type": "image", "source": {"type": "base64", "data": "AAAA"}},
                    {"type": "text", "text": QUESTION},
                ],
            },
            SAID,
        ]
    },
    "span": {"attributes": SPAN},
    "flat span": {f"attributes.{name}": json.dumps(value) for name, value in SPAN.items()},
    "OTLP values": {"spans": [{"attributes": otlp(SPAN)["kvlistValue"]["values"]}]},
    "span with a tool": {
        "gen_ai.input.messages": [
            *(parts("user", QUESTION), parts("assistant", {"type": "tool_call", "name": "find"})),
            parts("tool", {"type": "tool_call_response", "response": ARTICLE}),
        ],
        "gen_ai.output.messages": [parts("assistant", REPLY)],
    },
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_gives_the_same_reply(of_rows, name):
    log = of_rows(LAYOUTS[name])
    assert seen(log) == FROM_A_TOOL and not log.replies[0].fault


def test_a_spreadsheet_of_chats_is_read(tmp_path):
    with (path := tmp_path / "log.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["Input", "Output"], [json.dumps(CHAT), json.dumps(SAID)]])
    assert seen(read(path)) == FROM_A_TOOL


def test_a_result_that_is_an_object_stays_whole(of_rows):
    result = {"type": "parcel", "content": "kettle", "depot": 47}
    turn = parts("tool", {"type": "tool_call_response", "response": result})
    ((sources, _, _),) = seen(of_rows({"messages": [ASKED, turn, SAID]}))
    assert sources == [json.dumps(result)]


def test_a_batch_is_joined_from_its_two_files(tmp_path):
    other = {"messages": [SYSTEM, ASKED | {"content": "And?"}]}
    requests = [
        {"custom_id": name, "body": x} for name, x in (("a", CHAT), ("b", other), ("c", CHAT))
    ]
    responses = [
        {"id": "batch_req_2", "custom_id": "b", "response": None, "error": {"code": "expired"}},
        {"id": "batch_req_1", "custom_id": "a", "response": {"body": COMPLETION}, "error": None},
    ]
    files = write_log(tmp_path / "in.jsonl", requests), write_log(tmp_path / "out.jsonl", responses)
    for log in (read(*files), read(*reversed(files))):
        assert (seen(log), log.replies[0].id, len(log.silent)) == (FROM_A_TOOL, "a", 2)


def test_a_response_continues_the_one_that_it_names(of_rows):
    call = {"id": "resp_1", "output": [{"type": "function_call", "name": "find"}]}
    result = [{"type": "function_call_output", "output": ARTICLE}]
    first = {"request": {"model": "m", "input": QUESTION}, "response": call}
    second = {"request": {"previous_response_id": "resp_1", "input": result}, "response": RESPONSE}
    assert seen(of_rows(first, second)) == FROM_A_TOOL
    assert of_rows(second).replies[0].fault == CUT


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 2, 0), (2,)])
def test_each_turn_counts_once_in_any_order(of_rows, order):
    turns = [x for n in range(3) for x in (ASKED, SAID | {"content": f"Reply {n}."})]
    log = of_rows(*({"messages": [SYSTEM, *turns[: 2 * n + 2]]} for n in order))
    assert sorted(each.reply for each in log.replies) == ["Reply 0.", "Reply 1.", "Reply 2."]


def test_a_chat_that_happened_twice_counts_twice(of_rows):
    assert len(of_rows(LAYOUTS["chat"], LAYOUTS["chat"]).replies) == 2


@pytest.mark.parametrize(
    "rest",
    [
        {"response": None},
        {"response": ""},
        {"response": {}},
        {"response": {"error": {"message": "Overloaded"}}},
        {"response": json.dumps({"type": "error", "error": {"message": "Overloaded"}})},
        {"response": stream({"error": {"message": "Overloaded"}})},
        {"response": "Error code: 429 - {'error': 'Slow down'}"},
        {"response": "Internal Server Error", "status": "failure"},
        {"error": "Timed out"},
        {"response_body": None},
        {"response": {"choices": [{"message": {"content": None, "tool_calls": [{"id": "1"}]}}]}},
        {"response": {"object": "response", "output": []}},
        {"response": "<think>It is 24 months, but"},
    ],
)
def test_a_request_with_no_reply_is_counted_and_no_earlier_turn_stands_in(of_rows, rest):
    log = of_rows({"messages": [SYSTEM, ASKED, SAID, ASKED]} | rest)
    assert (log.replies, len(log.silent)) == ([], 1)


def test_text_that_was_cut_short_or_is_unknown_is_a_reply_that_is_not_judged(of_rows):
    assert [each.fault for each in read(DATA / "logs/litellm-truncated.jsonl").replies] == [CUT]
    torn = {"input": json.dumps(CHAT["messages"])[:-20], "output": REPLY}
    unknown = {"candidates": [{"said": REPLY}]}
    rows = [CHAT | {name: unknown} for name in ("response", "response_body")]
    log = of_rows(torn, *rows, {"input": {"said": QUESTION}, "output": SAID})
    assert [each.fault for each in log.replies] == [CUT, *[UNKNOWN_FORMAT] * 3]
    assert REPLY in log.replies[1].reply


def test_the_calls_to_a_retriever_are_no_replies(of_rows):
    search = {"input": QUESTION, "output": [{"page_content": ARTICLE}]}
    log = of_rows(search, {"input": {"order": 5}, "output": "Sent."}, LAYOUTS["chat"])
    assert (seen(log), len(log.silent)) == (FROM_A_TOOL, 2)


CALL = {"input": CHAT, "output": SAID}
AGENT = {"input": [ASKED], "output": [ASKED, SAID | {"content": "Let me look."}, SAID]}
PLAIN = {"input": QUESTION, "output": REPLY}


def spans(*rows, trace="traceId", own="spanId", parent="parentSpanId"):
    """Each is the parent of the next."""
    ids = ({trace: "t", own: f"s{n}", parent: f"s{n - 1}" if n else None} for n in range(len(rows)))
    return [each | row for each, row in zip(ids, rows, strict=True)]


TRACES = {
    "a parent with the same chat": spans(CALL, CALL),
    "a parent with only the texts": spans(PLAIN, CALL),
    "an agent, and a step between": spans({"name": "POST"}, AGENT, {"name": "step"}, CALL),
    "the step between is left out": spans(AGENT, {}, CALL)[::2],
    "a tool's span": [*spans(PLAIN, CALL), spans({}, PLAIN | {"spanId": "x", "output": "47"})[1]],
    "in one row": [{"spans": spans({"name": "POST"}, AGENT, {"name": "step"}, CALL)}],
    "LangSmith": spans(AGENT, CALL, trace="trace_id", own="id", parent="parent_run_id"),
    "Langfuse": [AGENT | {"id": "t"}, CALL | {"id": "o", "traceId": "t"}],
}


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("name", TRACES)
def test_a_reply_that_a_parent_span_repeats_counts_once_with_its_sources(of_rows, name, order):
    assert seen(of_rows(*TRACES[name][::order])) == FROM_A_TOOL


def test_equal_replies_that_are_not_above_each_other_all_count(of_rows):
    root, call = spans(AGENT, CALL)
    other_trace = (each | {"traceId": "u"} for each in (root, call))
    assert len(of_rows(root, call, call | {"spanId": "x"}, *other_trace).replies) == 3
    assert len(of_rows(CALL | {"id": "a"}, CALL | {"id": "b", "parent_id": "a"}).replies) == 2
    assert len(of_rows(*[CALL | {"trace_id": "t"}] * 2).replies) == 2
    helper = CALL | {"output": SAID | {"content": "months."}}
    assert len(of_rows(*spans(CALL, helper)).replies) == 2


def test_an_unknown_role_is_named(of_rows):
    warnings = []
    of_rows({"messages": [SYSTEM, ASKED, SAID | {"role": "agent"}, SAID]}, warn=warnings.append)
    assert warnings == ["Messages of the role 'agent' are neither sources nor replies."]


def test_a_flag_names_a_nested_reply_or_passage(of_rows):
    row = {"messages": [ASKED, SAID], "meta": {"found": [ARTICLE], "shown": "Two years."}}
    log = of_rows(row, reply="meta.shown", passage="meta.found")
    assert seen(log) == [([ARTICLE], QUESTION, "Two years.")]
    with pytest.raises(UserError, match="no 'meta.lost' column"):
        of_rows(row, passage="meta.lost")


def test_the_system_flag_serves_where_a_row_has_no_such_prompt(of_rows):
    log = of_rows({"question": QUESTION, "reply": REPLY}, LAYOUTS["chat"], system="Open at 9.")
    assert [sources for sources, _, _ in seen(log)] == [["Open at 9."], [ARTICLE]]


@pytest.mark.parametrize("end", [b'{"messages": [{"role": "us', '{"id": "é'.encode()[:-1]])
def test_a_half_written_last_line_is_skipped_and_said(tmp_path, end):
    (path := tmp_path / "live.jsonl").write_bytes(
        json.dumps(LAYOUTS["chat"]).encode() + b"\n" + end
    )
    warnings = []
    assert seen(read(path, warn=warnings.append)) == FROM_A_TOOL
    assert "half written" in warnings[0]
    path.write_bytes(end + b"\n" + json.dumps(LAYOUTS["chat"]).encode())
    with pytest.raises(UserError, match="line 1"):
        read(path)
