"""`grounding=decline` gives the whole answer or none of it."""

import json

import pytest

from tests.observers.grounding.asking import (
    ANSWER,
    CHAT,
    INVENTED,
    MESSAGES,
    SHIPS,
    SOUND,
    ask,
    each_way,
    every_route,
)
from tests.support.checker import checker_file
from tests.support.offline import offline


@each_way
@every_route
def test_a_sound_answer_arrives_whole(bot, saying, route, stream):
    reply = ask(bot, saying(f"{SOUND}\n\n{SHIPS}\n", grounding="decline"), stream, route)
    assert (reply.text, reply.spelled) == (f"{SOUND}\n\n{SHIPS}\n", [SOUND, SHIPS])


@each_way
@every_route
def test_one_flag_declines_the_answer(bot, saying, route, stream):
    reply = ask(bot, saying(ANSWER, grounding="decline", decline_text="Sorry."), stream, route)
    assert (reply.text, reply.spelled) == ("Sorry.", ["", ""])
    assert [(each["flagged"], each["citations"]) for each in reply.sentences] == [
        (False, []),
        (True, []),
    ]
    said = json.dumps(reply.parts)
    assert ("content_filter" in said or '"refusal"' in said) and "Return shoes" not in said


@each_way
def test_generation_stops_at_the_first_flag(bot, saying, stream):
    options = saying(f"{INVENTED} {'And more. ' * 80}", grounding="decline", pause=0.01)
    body = {"stream_options": {"include_usage": True}} if stream else {}
    *_, last = ask(bot, options, stream, **body).parts
    assert (
        len(saying(INVENTED)["script"])
        <= last["usage"]["completion_tokens"]
        < len(options["script"]) / 2
    )
    bot.wait_for(lambda: not bot.metric("vllm:num_requests_running"))


def test_each_of_n_samples_is_declined_or_not_by_itself(bot, tokenizer):
    body = {"messages": MESSAGES, "n": 12, "seed": 1, "temperature": 2, "max_tokens": 12}
    body["allowed_token_ids"] = tokenizer.encode("abcdefgh\n\n7")
    reported, declined = (
        bot.post(CHAT, **body, vllm_xargs={"grounding": mode}).json()["choices"]
        for mode in ("report", "decline")
    )
    texts = [choice["message"]["content"] for choice in reported]
    assert 0 < sum("7" in text for text in texts) < len(texts)
    expected = ["I don't know." if "7" in text else text for text in texts]
    assert [choice["message"]["content"] for choice in declined] == expected


def test_it_suits_structured_output(bot):
    def answer(choice):
        body = {"structured_outputs": {"choice": [choice]}}
        return ask(bot, {"grounding": "decline"}, **body).text

    assert (answer('{"a": 1}'), answer('{"a": 7}')) == ('{"a": 1}', "I don't know.")


@pytest.mark.slow
def test_every_mode_works_offline(tokenizer, tmp_path):
    from vllm import SamplingParams
    from vllm.sampling_params import StructuredOutputsParams

    messages = [{"role": "system", "content": SHIPS}, {"role": "user", "content": "When?"}]
    config = {"grounding_checker": checker_file(tmp_path), "withheld_text": "Cut."}
    grammar = StructuredOutputsParams(choice=[f"{SHIPS} {INVENTED}"])
    letters = {"allowed_token_ids": tokenizer.encode("ab\n7"), "seed": 2, "temperature": 2}
    asked = [
        SamplingParams(max_tokens=60, structured_outputs=grammar, extra_args={"grounding": mode})
        for mode in ("report", "decline")
    ] + [
        SamplingParams(max_tokens=30, **letters, extra_args={"grounding": mode})
        for mode in ("off", "withhold")
    ]
    with offline(tokenizer.name_or_path, "plain", decoding_config=config) as engine:
        results = engine.llm.chat([messages] * 4, asked, use_tqdm=False)
    reported, declined, plain, withheld = (result.outputs[0] for result in results)
    assert [each["flagged"] for each in reported.sentences] == [False, True]
    assert reported.sentences[0]["citations"][0]["role"] == "system"
    assert (declined.text, declined.finish_reason) == ("I don't know.", "content_filter")
    sound = [line for line in plain.text.split() if "7" not in line]
    assert sound and withheld.text.split() == [*sound, "Cut."]
