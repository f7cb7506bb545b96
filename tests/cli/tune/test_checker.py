"""`eaacd tune --checker`, with the tiny entailment model, on small files in RAGTruth's layout."""

import json
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import pytest
import yaml

from eaacd_vllm.cli.tune.checker import examples, ragtruth
from eaacd_vllm.errors import UserError
from eaacd_vllm.observers.grounding.checker import Checker, CheckerFile, Claim
from tests.support.checker import checker_file
from tests.support.command import refusal_of, run


def write_ragtruth(folder, count=12):
    """Two sources in three are of the train split. Each has one answer of poor quality."""
    sources, responses = [], []
    for number in range(count):
        passage, is_qa = f"Parcel {'x' * number} is late.", number % 2
        info = {"question": "Why?", "passages": passage} if is_qa else passage
        task = "QA" if is_qa else "Summary"
        sources.append({"source_id": str(number), "task_type": task, "source_info": info})
        for quality in ("good", "truncated"):
            labels = [{"start": 15, "end": 17, "label_type": "Evident Conflict"}]
            row = {"source_id": number, "response": "It is late. We pay 777.", "labels": labels}
            responses.append(row | {"quality": quality, "split": "train" if number % 3 else "test"})
    for name, rows in (("source_info", sources), ("response", responses)):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


def test_it_fits_a_head_for_another_model_and_resumes(tmp_path, capsys):
    model, output = CheckerFile.load(checker_file(tmp_path)).model, tmp_path / "fitted.json"
    flags = "tune", "--checker", model, "--data", write_ragtruth(tmp_path), "--limit", 3
    printed = run(capsys, *flags, "--output", output).out
    assert "written, german" in printed and "grounding_checker" in printed

    file, journal = CheckerFile.load(output), (tmp_path / "fitted-run/journal.jsonl").read_text()
    assert (file.model, file.revision, len(file.fitted_on)) == (model, None, 6)
    claims = Claim("The parcel is late."), Claim("We pay 777.")
    sound, wrong = Checker(file).judge([(["The parcel is late."], claim) for claim in claims])
    assert sound.unsupported < file.threshold < wrong.unsupported

    run(capsys, *flags, "--output", output)
    assert CheckerFile.load(output) == file
    assert (tmp_path / "fitted-run/journal.jsonl").read_text() == journal


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--risk"], "--risk does not go with --checker"),
        ([], "lacks 120 of the 120 sources"),
        (["--data", "absent"], "absent is no folder"),
    ],
)
def test_bad_flags_are_refused(capsys, tmp_path, flags, cause):
    command = (
        "tune",
        "--checker",
        "--data",
        write_ragtruth(tmp_path),
        "--output",
        tmp_path / "c.json",
    )
    assert cause in refusal_of(lambda *more: run(capsys, *command, *more), capsys)(*flags)


def test_a_fit_takes_the_train_split_and_only_answers_of_good_quality(tmp_path):
    sources = ragtruth.load(write_ragtruth(tmp_path))
    fitted_on = ragtruth.to_fit(sources, 100)
    assert [len(source.responses) for source in sources] == [1] * 12
    assert {each.responses[0].split for each in sources if each.digest in fitted_on} == {"train"}
    assert (len(fitted_on), len(ragtruth.unseen(sources, fitted_on))) == (8, 4)
    assert [each.label for each in examples.of_ragtruth(sources[0], 1)] == [
        "unmarked",
        "contradicts",
    ]


def test_the_fit_has_every_third_help_article_and_no_other():
    path = Path(__file__).parents[3] / "benchmarks/data/support_articles.yaml"
    articles = [each["text"] for each in yaml.safe_load(path.read_text("utf-8"))["articles"]]
    assert {example.sources[0] for example in examples.help_desk()} == set(articles[::3])


def test_a_row_in_another_format_is_named(tmp_path):
    with (write_ragtruth(tmp_path) / "response.jsonl").open("a") as file:
        file.write('{"source_id": "1", "response": "a", "labels": [{"start": 1}]}\n')
    with pytest.raises(UserError, match="response.jsonl, line 25: not in RAGTruth's format"):
        ragtruth.load(tmp_path)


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
    downloaded = ragtruth.load(None)
    assert len(downloaded) == 12 and downloaded == ragtruth.load(published)


def test_a_failed_download_names_the_cause_and_the_way_round_it(published):
    with pytest.raises(UserError, match=r"Cannot download RAGTruth \(404 .* a copy with --data"):
        ragtruth.load(None)
