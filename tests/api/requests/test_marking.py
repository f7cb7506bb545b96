"""Each way of marking a passage, on each route. The tiny model has one token for each byte."""

import json

import pytest

PASSAGES = ['東京の塔 is "333 m".\nTall!', "برج 🗼"]
TEXT = f"<doc>{PASSAGES[0]}</doc> and <doc>{PASSAGES[1]}</doc> How tall?"
MESSAGES = [{"role": "user", "content": TEXT}]
CHAT = f"user: {TEXT}\nassistant:"
CAD = {"decoding": "cad", "cad_alpha": 4}
# Its body, the prompt that it renders, and where its reply has the text.
ROUTES = {
    "/v1/completions": ({"prompt": TEXT, "max_tokens": 8}, TEXT, ("choices", 0, "text")),
    "/v1/chat/completions": (
        {"messages": MESSAGES, "max_tokens": 8},
        CHAT,
        ("choices", 0, "message", "content"),
    ),
    "/v1/responses": (
        {"input": TEXT, "max_output_tokens": 8},
        CHAT,
        ("output", 0, "content", 0, "text"),
    ),
    "/v1/messages": ({"messages": MESSAGES, "max_tokens": 8}, CHAT, ("content", 0, "text")),
}
# As real templates do, this trims messages, and writes a tool's result as JSON.
TEMPLATE = (
    "{% for document in documents or [] %}Document: {{ document.text }}\n{% endfor %}"
    "{% for m in messages %}{{ m.role }}: "
    "{{ m.content | tojson if m.role == 'tool' else m.content | trim }}\n{% endfor %}assistant:"
)

every_route = pytest.mark.parametrize("route", ROUTES)


def spans(rendered, texts):
    starts = [rendered.encode().index(text.encode()) for text in texts]
    return [at + n for at, text in zip(starts, texts, strict=True) for n in (0, len(text.encode()))]


@every_route
def test_each_way_gives_the_answer_of_the_same_tokens(server, route):
    body, rendered, path = ROUTES[route]
    marked = {"passage_tokens": spans(rendered, PASSAGES)}
    expected, partial = (
        server.complete(rendered, CAD | way, max_tokens=8, ignore_eos=False)[0]["text"]
        for way in (marked, {"passage": PASSAGES[1]})
    )
    assert expected != partial
    for way in ({"passage": PASSAGES}, {"passage_tag": "doc"}, marked):
        reply = server.post(route, **body, temperature=0, vllm_xargs=CAD | way).json()
        for key in path:
            reply = reply[key]
        assert reply == expected, way


@every_route
@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_a_bad_marking_is_refused_with_its_cause(server, route, stream):
    key = {"/v1/completions": "prompt", "/v1/responses": "input"}.get(route)
    text = f"{TEXT} <ref>"
    prompt = {key: text} if key else {"messages": [{"role": "user", "content": text}]}
    for way, cause in [
        ({"passage": [PASSAGES[0], "moat"]}, "'moat' is not in the rendered prompt"),
        ({"passage_tokens": [9, 12, 3, 5]}, "out of order"),
        ({"passage_tokens": [3, 500]}, "out of range"),
        ({"passage_tokens": [3, 5, 7]}, "pairs"),
        ({"passage_tag": "ref"}, "the prompt has no <ref>...</ref>"),
        ({"passage_tag": "doc", "passage": "How"}, "in one way"),
        ({"passage_tag": "source"}, "the prompt has no <source>"),
        ({}, "nothing is marked"),
    ]:
        body = ROUTES[route][0] | prompt
        response = server.post(route, **body, stream=stream, vllm_xargs=CAD | way)
        assert response.status_code == 400, response.text
        assert cause in response.json()["error"]["message"]


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("way", [{"passage_tokens": [2, 4]}, {"passage_tag": "doc"}], ids=str)
def test_marks_that_truncation_would_move_are_refused(server, way, stream):
    body = {"prompt": TEXT, "max_tokens": 1, "stream": stream, "vllm_xargs": CAD | way}
    length = len(TEXT.encode())
    assert server.post("/v1/completions", truncate_prompt_tokens=length + 1, **body).is_success
    response = server.post("/v1/completions", truncate_prompt_tokens=length - 9, **body)
    assert response.status_code == 400
    assert "truncate_prompt_tokens may have cut" in response.text


def test_documents_tool_results_and_trimmed_messages(server):
    document, question, result = "<doc>Le café</doc>", "\n Which <doc>tower</doc>?\n", PASSAGES[0]
    call = {"id": "1", "type": "function", "function": {"name": "search", "arguments": "{}"}}
    messages = [
        {"role": "user", "content": question},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": json.dumps([f"<doc>{result}</doc>"])},
    ]
    body = {"messages": messages, "documents": [{"text": document}], "chat_template": TEMPLATE}
    escaped = json.dumps(json.dumps(result)[1:-1])[1:-1]
    for way, texts in [
        ({"passage": ["Le café", question, result]}, ["Le café", question.strip(), escaped]),
        ({"passage_tag": "doc"}, ["Le café", "tower", escaped]),
    ]:
        reply = server.post("/v1/decoding/explain", **body, max_tokens=1, vllm_xargs=CAD | way)
        rendered = server.post("/detokenize", tokens=reply.json()["prompt_token_ids"]).json()
        assert reply.json()["choices"][0]["passage_tokens"] == spans(rendered["prompt"], texts)


def test_each_prompt_of_a_list_has_its_own_passage(server):
    prompts = [TEXT, f"Read this first. {TEXT}"]
    choices = server.complete(prompts, CAD | {"passage": PASSAGES}, "/v1/decoding/explain")
    assert [c["passage_tokens"] for c in choices] == [spans(text, PASSAGES) for text in prompts]


def test_marking_changes_neither_the_tokens_nor_what_the_prefix_cache_shares(server):
    body = {"messages": MESSAGES, "max_tokens": 1, "return_token_ids": True, "cache_salt": __name__}
    ways = [{"passage_tag": "doc"}, {"decoding": "plain"}, {"passage": "How"}]
    replies = [server.post("/v1/chat/completions", **body, vllm_xargs=CAD | w).json() for w in ways]
    tokens = server.post("/tokenize", messages=MESSAGES).json()["tokens"]
    assert [reply["prompt_token_ids"] for reply in replies] == [tokens] * 3
    cached = [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies]
    whole_blocks = (len(tokens) - 1) // 16 * 16
    assert cached == [0, whole_blocks, whole_blocks]
