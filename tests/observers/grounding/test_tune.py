"""`eaacd tune --grounding`, on a small file in RAGTruth's layout."""

import json
import random
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from eaacd_vllm.cli.common.client import Client
from eaacd_vllm.cli.common.journal import Journal
from eaacd_vllm.cli.main import main
from eaacd_vllm.cli.tune.grounding import fit, ragtruth
from eaacd_vllm.cli.tune.grounding.examples import Example
from eaacd_vllm.cli.tune.grounding.reading import Reading, chat
from eaacd_vllm.errors import UserError
from eaacd_vllm.observers.grounding.probe import GroundingModel
from tests.support.checker import checker_file
from tests.support.command import refusal_of, run
from tests.support.offline import offline


def write_ragtruth(folder, count=14):
    """The marked sentences are those in capitals, which even a random model can tell apart."""
    noise, sources, responses = random.Random(0), [], []

    def sentence(letters):
        return f"A{''.join(noise.choices(letters, k=9))}."

    for number in range(count):
        passage, is_qa = sentence("abcde"), number % 2
        info = {"question": f"Why {number}?", "passages": passage} if is_qa else passage
        task = "QA" if is_qa else "Summary"
        sources.append({"source_id": str(number), "task_type": task, "source_info": info})
        for marked in (False, True):
            text = f"{sentence('abcde')} {sentence('VWXYZ' if marked else 'abcde')}"
            labels = [{"start": 14, "end": 16, "label_type": "Evident Baseless Info"}] * marked
            responses.append({"source_id": str(number), "response": text, "labels": labels})
    for name, rows in (("source_info", sources), ("response", responses)):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


@pytest.fixture(scope="module")
def tuned(bot, tmp_path_factory):
    folder = write_ragtruth(tmp_path_factory.mktemp("ragtruth"))
    flags = ["tune", "--grounding", "--url", bot.url, "--data", folder]
    main([*map(str, flags), "--output", str(folder / "fitted.json")])
    return folder, flags


def test_it_reports_on_unseen_sources_and_resumes(tuned, capsys):
    folder, flags = tuned
    journal, file = (folder / "fitted-run/journal.jsonl").read_text(), folder / "fitted.json"
    first = file.read_text()
    printed = run(capsys, *flags, "--output", file).out
    assert "7 sources, 28 sentences, 7 unsupported" in printed and "grounding_model" in printed
    assert (file.read_text(), (folder / "fitted-run/journal.jsonl").read_text()) == (first, journal)
    tasks = json.loads((folder / "fitted-run/results.json").read_text())["tasks"]
    assert all(task["AUROC by sentence"]["value"] > 0.9 for task in tasks.values())


def test_a_server_gives_the_scores_that_the_fit_would(tuned, bot, tokenizer, tmp_path):
    from vllm import SamplingParams

    model, messages = GroundingModel.load(tuned[0] / "fitted.json"), chat("Abba.", "Why?")
    config = {"grounding_model": str(tuned[0] / "fitted.json"), "passage_tag": "doc"}
    config["grounding_checker"] = checker_file(tmp_path, flags=False)
    letters, options = tokenizer.encode("abXY"), {"grounding": "report"}
    params = SamplingParams(max_tokens=9, seed=0, allowed_token_ids=letters, extra_args=options)
    with offline(bot.model, "plain", decoding_config=config, max_model_len=256) as engine:
        (output,) = engine.llm.chat(messages, params, use_tqdm=False)[0].outputs
    with Client(bot.url) as client:  # no row has read the last token
        reading = Reading(client, Journal(tmp_path, client.origin))
        (read,), (whole,) = (
            reading.sentences(messages, x) for x in (output.text[:-1], output.text)
        )
    table = fit.Table.of([Example(read._replace(features=whole.features), 0, "", 0, False)])
    fitted = fit.Fit(model.probe, model.intercept, model.terms, model.threshold, "")
    assert [output.sentences[0]["unsupported"]] == pytest.approx(fitted.predict(table), abs=0.005)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--risk"], "--risk does not go with --grounding"),
        (["--limit", 2], "at least 10 sources, not 4"),
        (["--data", "absent"], "absent is no folder"),
    ],
)
def test_bad_flags_are_refused(tuned, capsys, tmp_path, flags, cause):
    refused = refusal_of(lambda *more: run(capsys, *tuned[1], *more), capsys)
    assert cause in refused("--output", tmp_path / "g.json", *flags)


def test_a_row_in_another_format_is_named(tmp_path):
    with (write_ragtruth(tmp_path) / "response.jsonl").open("a") as file:
        file.write('{"source_id": "1", "response": "a", "labels": [{"start": 1}]}\n')
    with pytest.raises(UserError, match="response.jsonl, line 29: not in RAGTruth's format"):
        ragtruth.load(tmp_path, 100)


@pytest.fixture
def published(tmp_path, monkeypatch):
    """A folder that is served in place of RAGTruth's own site."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with HTTPServer(("127.0.0.1", 0), handler) as site:
        threading.Thread(target=site.serve_forever).start()
        monkeypatch.setattr(ragtruth, "HOME", f"http://127.0.0.1:{site.server_port}")
        yield tmp_path
        site.shutdown()


def test_a_download_gives_the_same_sources_as_a_copy(published):
    write_ragtruth(published)
    downloaded = ragtruth.load(None, 100)
    assert len(downloaded) == 14 and downloaded == ragtruth.load(published, 100)


def test_a_failed_download_names_the_cause_and_the_way_round_it(published):
    with pytest.raises(UserError, match=r"Cannot download RAGTruth \(404 .* a copy with --data"):
        ragtruth.load(None, 100)
