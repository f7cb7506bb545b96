"""Files as the owner of a bot with retrieval brings them."""

import bz2
import gzip
import json
from dataclasses import replace
from pathlib import Path

import pytest

from eaacd_vllm.cli.common import files
from eaacd_vllm.cli.eval.data import dataset
from eaacd_vllm.cli.eval.data.item import Item
from eaacd_vllm.cli.eval.data.tasks import TASKS
from eaacd_vllm.cli.eval.run.grading import contains
from eaacd_vllm.cli.tune import search
from eaacd_vllm.errors import UserError

EXPORT = (Path(__file__).parents[3] / "examples/support.csv").read_text(encoding="utf-8")
NAMED = {"question": "Customer Question", "passage": "help article", "id": "Ticket"}


@pytest.fixture
def warnings():
    return []


@pytest.fixture
def load(tmp_path, warnings):
    def read(content, name="file.csv", task="custom", **changes):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        if "template" in changes:
            changes["passage_template"] = None
        return dataset.load(replace(TASKS[task], **changes), path, warn=warnings.append)

    return read


@pytest.mark.parametrize("space", [" ", "\u00a0"])
def test_an_export_is_read_whole(load, warnings, space):
    content = EXPORT.replace("14 days; f", f"14{space}days;{space}f").replace("\n", "\r\n")
    data = load(content.encode("utf-8-sig"), columns=NAMED, answer_separator=";", unanswerable=True)
    assert [item.id for item in data.items] == [f"004{n}" for n in range(1, 7)]
    assert data.items[0].answers == ("14 days", "fourteen days", "two weeks")
    assert [item.answerable for item in data.items] == [True] * 4 + [False] * 2
    assert data.prompt(data.items[4]) == (
        "Passage: Child seats fit city bikes only. Ask for one when you book.\n"
        "Q: How much does a child seat cost?\nA:"
    )
    assert warnings == []


def test_refusals_show_the_flags_that_settle_them(load):
    with pytest.raises(UserError, match="'Ticket', 'Customer Question', 'Help Article'") as error:
        load(EXPORT)
    assert "--column question='Customer Question'" in str(error.value)
    with pytest.raises(UserError, match="(?s)line 2: .*--answer-separator ';'.*line 6.*--unansw"):
        load(EXPORT, columns=NAMED)
    with pytest.raises(UserError, match="no 'Artikel' column"):
        load(EXPORT, columns=NAMED | {"passage": "Artikel"})


def test_any_column_is_a_placeholder_and_others_stay_text(load, warnings):
    content = "question,context,Plan Name,answer\nWhy {context}?,Since {question}.,Pro,x\n"
    data = load(content, template='{context}\n{Plan Name} {tier} {"a": 1}\nQ: {question}')
    assert data.prompt(data.items[0]) == 'Since {question}.\nPro {tier} {"a": 1}\nQ: Why {context}?'
    assert warnings == ["{tier} in --template names no column, so it is sent as it is."]


def test_a_passage_that_is_not_sent_is_warned_of(load, warnings):
    load("question,context,answer\nWhy?,Because.,x\n", template="{question}")
    load("question,Top Chunk,answer\nWhy?,Because.,x\n")
    assert "has no {passage}" in warnings[0]
    assert "--column passage='Top Chunk'" in warnings[1]


def test_no_break_spaces_match_as_spaces():
    assert contains("45\u00a0days", "45 days") and contains("45 days", "45\u202fdays")


@pytest.mark.parametrize(
    ("word", "encoding"), [("Москва", "cp1251"), ("東京", "shift_jis"), ("Émile", "cp1252")]
)
def test_another_encoding_is_refused_until_it_is_named(load, word, encoding):
    content = f"question,answer\nWhere?,{word}\n".encode(encoding)
    with pytest.raises(UserError, match="line 2: not valid UTF-8.*--encoding"):
        load(content)
    assert load(content, encoding=encoding).items[0].answers == (word,)


def test_a_stray_byte_is_refused_with_its_line(load):
    with pytest.raises(UserError, match="line 3: not valid UTF-8.*--encoding"):
        load("question,answer\nWhere?,São Paulo\n".encode() + b"Why?,\x96\n")


ROW = '{"question": "x", "answer": "y"}\n'
BROKEN = {
    "not gzip": (b"question,answer\n", "f.gz", "Cannot read .*f.gz: Not a gzipped"),
    "short gzip": (gzip.compress(ROW.encode())[:-9], "f.gz", "Cannot read .*f.gz: .*ended"),
    "corrupt gzip": (gzip.compress(b"")[:10] + b"\xff" * 9, "f.gz", "Cannot read .*f.gz: .*block"),
    "short bzip2": (bz2.compress(ROW.encode())[:-9], "f.bz2", "Cannot read .*f.bz2"),
    "long line": ("x" * 200_000 + "\ny\n", "f", "f: no header row"),
    "deep": ("[" * 100_000, "f", "f, line 1: the JSON is nested too deeply"),
    "huge number": (ROW + '{"answer": ' + "9" * 5000 + "}", "f", "f, line 2: a number has too"),
    "fence": (f"```json\n{ROW}```\n", "f", "f, line 1: '```json' is not JSON"),
    "comment": (f"# ours, v2\n{ROW}", "f", "f, line 1: '# ours, v2' is not JSON"),
    "late comment": (f"{ROW}// more\n{ROW}", "f", "f, line 2: '// more' is not JSON"),
}


@pytest.mark.parametrize("fault", BROKEN)
def test_a_broken_file_gets_a_short_message(load, fault):
    content, name, message = BROKEN[fault]
    with pytest.raises(UserError, match=message) as error:
        load(content, name)
    assert len(str(error.value)) < 400


def test_the_size_limit_holds_packed_or_not(load, tmp_path, monkeypatch):
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(files.MAX_BYTES + 1)
    with pytest.raises(UserError, match="huge.csv holds over 512 MiB"):
        dataset.load(TASKS["custom"], tmp_path / "huge.csv")
    monkeypatch.setattr(files, "MAX_BYTES", 2**20)
    with pytest.raises(UserError, match="holds over 1 MiB"):
        load(gzip.compress(ROW.encode() * 40_000), "f.gz")


def test_repeated_rows_count_once(load, warnings):
    rows = "".join(f"{copy}-{n},q{n},a\n" for copy in range(8) for n in range(12))
    data = load("id,question,answer\n" + rows)
    assert sorted(data.sample) == list(range(12))
    assert "84 of 96 rows repeat an earlier one" in warnings[0]


def test_no_passage_or_question_is_in_both_halves(load):
    # Questions 0 and 1, 2 and 3, ... share a passage; each is also asked, retyped, of another.
    rows = [f"q{n}?,p{n // 2},a\nQ{n} ?,other {n},a\n" for n in range(40)]
    data = load("question,passage,answer\n" + "".join(rows))
    assert len(set(data.groups)) == 20
    first, second = ({index // 4 for index in half} for half in search.halves(data))
    assert len(first) == len(second) == 10 and not first & second


def test_a_passage_that_every_row_has_links_none(load):
    data = load("question,passage,answer\n" + "".join(f"q{n},manual,a\n" for n in range(9)))
    assert len(set(data.groups)) == 9


def test_squad2_as_its_authors_and_the_hub_store_it(load):
    asked = [
        {"id": "a", "question": "What melts? ", "answers": [{"text": "Ice"}, {"text": "Ice"}]},
        {"id": "b", "question": "What burns?", "answers": [], "plausible_answers": [{"text": "x"}]},
    ]
    nested = {"data": [{"title": "Ice", "paragraphs": [{"context": "Ice melts.", "qas": asked}]}]}
    flat = [
        row | {"context": "Ice melts.", "answers": {"text": [a["text"] for a in row["answers"]]}}
        for row in asked
    ]
    for layout in (nested, flat):
        data = load(json.dumps(layout), task="squad2")
        assert data.items == [
            Item("What melts?", answers=("Ice",), passage="Ice melts."),
            Item("What burns?", passage="Ice melts."),
        ]
        assert data.prompt(data.items[0]).startswith("Passage: Ice melts.\nQuestion: What melts?\n")


def test_nq_synth_takes_the_line_with_the_passage(load):
    ask = "answer the following question: \nQuestion: Who sang ?\nAnswer:"
    texts = [f"<P> Ann sang . </P> \nUsing only the references listed above, {ask}", ask]
    rows = [
        {"input_index": 7, "assigned_process": n, "context_string": text, "gold_answers": "Ann"}
        for n, text in enumerate(texts)
    ]
    assert load("\n".join(map(json.dumps, rows)), task="nq_synth").items == [
        Item("Who sang?", answers=("Ann",), passage="<P> Ann sang . </P>")
    ]
