"""Files as Hugging Face, Ragas, promptfoo, DeepEval, LangSmith and spreadsheets write them."""

import csv
import datetime
import io
import json
from dataclasses import replace

import openpyxl
import pytest
from datasets import Dataset

from eaacd_vllm.cli.eval.data import dataset
from eaacd_vllm.cli.eval.data.tasks import TASKS
from eaacd_vllm.cli.tables import spreadsheets
from eaacd_vllm.errors import UserError

NAMES = ["Lima", "Ciudad de los Reyes"]
ASKED = {"role": "user", "content": "Capital?"}


@pytest.fixture
def warnings():
    return []


@pytest.fixture
def load(tmp_path, warnings):
    def read(name, rows=None, **changes):
        path = tmp_path / name
        if name.endswith(".jsonl"):
            path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        elif rows:
            writer = csv.DictWriter(text := io.StringIO(), rows[0])
            writer.writeheader()
            writer.writerows(rows)
            path.write_text(text.getvalue())
        return dataset.load(replace(TASKS["custom"], **changes), path, warn=warnings.append).items

    return read


@pytest.mark.parametrize("answers", [NAMES, [*NAMES, 'It\'s "it"', "long " * 20 + "one"], ["Lima"]])
@pytest.mark.parametrize("as_in_squad", [False, True])
def test_a_list_from_datasets_to_csv(load, tmp_path, answers, as_in_squad):
    cell = {"text": answers, "answer_start": [0] * len(answers)} if as_in_squad else answers
    Dataset.from_list([{"question": "Capital?", "answers": cell}]).to_csv(tmp_path / "a.csv")
    assert load("a.csv")[0].answers == tuple(answers)


def test_a_list_that_numpy_shortened_is_refused(load):
    with pytest.raises(UserError, match="line 2: the list in 'answer' was shortened"):
        load("a.csv", [{"question": "q", "answer": "['a' 'b' ... 'z']"}])


def test_ragas(load):
    rows = [
        {"user_input": f"q{n}", "retrieved_contexts": str(contexts), "reference": "Lima"}
        for n, contexts in enumerate(
            [["One.\nTwo.", "It's three."], [], [{"page_content": "Four."}]]
        )
    ]
    passages = [item.passage for item in load("ragas.csv", rows)]
    assert passages == ["One.\nTwo.\n\nIt's three.", "", "Four."]


@pytest.mark.parametrize("passage", ["[1] See the map. [2]", "[1, 2]", "[...]"])
def test_a_passage_in_brackets_stays_as_it_is(load, passage):
    assert (
        load("a.csv", [{"question": "q", "answer": "a", "context": passage}])[0].passage == passage
    )


@pytest.mark.parametrize(
    ("expected", "answers"),
    [
        ("contains: Lima", ("Lima",)),
        ("icontains:Lima", ("Lima",)),
        ("contains-any: Lima, Ciudad de los Reyes", tuple(NAMES)),
        ("Lima", ("Lima",)),
        ("python", ("python",)),
        ("note: a|b", ("note: a|b",)),
    ],
)
def test_promptfoo(load, expected, answers):
    assert (
        load("tests.csv", [{"question": "Capital?", "__expected": expected}])[0].answers == answers
    )


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        ({"__expected": "llm-rubric: is polite"}, "assertion 'llm-rubric'"),
        ({"__expected": "similar(0.8):Lima"}, "assertion 'similar'"),
        ({"__expected": "not-contains: Quito"}, "assertion 'not-contains'"),
        ({"__expected": "is-json"}, "assertion 'is-json'"),
        ({"__expected1": "contains: a", "__expected2": "contains: b"}, "2 of promptfoo's"),
    ],
)
def test_an_assertion_that_we_cannot_run_is_refused_by_name(load, cells, cause):
    with pytest.raises(UserError, match=f"line 2: .*{cause}"):
        load("tests.csv", [{"question": "Capital?"} | cells])


def test_alpaca(load):
    rows = [
        {"instruction": "Name its capital.", "input": x, "output": "Lima"} for x in ("Peru", "")
    ]
    questions = [item.question for item in load("alpaca.jsonl", rows)]
    assert questions == ["Name its capital.\n\nPeru", "Name its capital."]


@pytest.mark.parametrize(("name", "empty"), [("a.jsonl", None), ("a.csv", ""), ("a.csv", "[]")])
def test_an_empty_column_is_passed_over(load, warnings, name, empty):
    row = {"input": "q", "expected_output": "a", "context": empty, "retrieval_context": ["Text."]}
    assert (load(name, [row])[0].passage, warnings) == ("Text.", [])


def test_the_ground_truth_is_taken_before_a_models_answer(load):
    row = {"question": "Capital?", "answer": "Quito", "ground_truth": "Lima"}
    assert load("ragas.csv", [row])[0].answers == ("Lima",)


@pytest.mark.parametrize(
    ("row", "columns"),
    [
        (
            {"messages": [ASKED, {"role": "assistant", "content": "Lima"}]},
            {"answer": "messages.1.content"},
        ),
        ({"messages": [ASKED, {"role": "assistant", "content": "Quito"}], "expected": "Lima"}, {}),
        ({"input": [ASKED], "ideal": "Lima"}, {}),
        ({"vars": {"question": "Capital?"}, "assert": [{"type": "contains", "value": "Lima"}]}, {}),
        ({"inputs": {"question": "Capital?"}, "outputs": {"answer": "Lima"}}, {}),
        (
            {"turns": [ASKED], "meta": {"gold": {"city": "Lima"}}},
            {"question": "turns.0.content", "answer": "meta.gold.city"},
        ),
    ],
)
def test_nested_json(load, row, columns):
    (item,) = load("a.jsonl", [row], columns=columns)
    assert (item.question, item.answers) == ("Capital?", ("Lima",))


def test_a_bots_own_reply_is_not_taken_for_the_truth(load):
    with pytest.raises(UserError, match="eaacd audit.*--column answer=messages.1.content"):
        load("a.jsonl", [{"messages": [ASKED, {"role": "assistant", "content": "Lima"}]}])


def test_cells_that_say_there_is_no_answer(load):
    rows = [{"question": f"q{n}", "answer": x} for n, x in enumerate(["N/A", "#N/A", " - ", "24"])]
    assert [item.answers for item in load("a.csv", rows, unanswerable=True)] == [
        (),
        (),
        (),
        ("24",),
    ]
    with pytest.raises(UserError, match="line 2: the answer is empty, or N/A.*--unanswerable"):
        load("a.csv")
    row = {"question": "Any fee?", "answer": "None"}
    with pytest.raises(UserError, match="'None' could be the answer"):
        load("a.csv", [row], unanswerable=True)
    assert load("a.csv", [row | {"answerable": "yes"}], unanswerable=True)[0].answers == ("None",)


def test_the_advice_names_a_nested_field(load):
    with pytest.raises(UserError, match="--column question=data.question"):
        load("a.jsonl", [{"data": {"question": "q"}, "answer": "a"}])


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)


def test_a_spreadsheet(load, tmp_path):
    rows = [["Our questions"], [], ["Question", "Answer"], ['How "many",\nthen?', 14]]
    rows += [["Price?", 0.1 + 0.2], ["When?", datetime.date(2024, 2, 1)], ["Où?", "007"]]
    workbook(tmp_path / "a.xlsx", Notes=[["Read me"]], Data=rows)
    assert [(item.question, *item.answers) for item in load("a.xlsx")] == [
        ('How "many",\nthen?', "14"),
        ("Price?", "0.3"),
        ("When?", "2024-02-01"),
        ("Où?", "007"),
    ]
    workbook(tmp_path / "b.xlsx", Old=rows, New=rows)
    with pytest.raises(UserError, match="sheets 'Old' and 'New'"):
        load("b.xlsx")


FORMATTED = [
    (0.15, "0%", "15%"),
    (0.125, "0.0%", "12.5%"),
    (0.125, "0%", "13%"),
    (1234.5, '"$"#,##0.00_);[Red]\\("$"#,##0.00\\)', "$1,234.50"),
    (9, "#,##0.00\\ [$€-407]", "9.00 €"),
    (5, '_("$"* #,##0.00_);_("$"* \\(#,##0.00\\);_("$"* "-"??_);_(@_)', "$5.00"),
    (30, '0" days"', "30 days"),
    (15, '0"%"', "15%"),
    (7, "000", "007"),
    (-2.5, "0.##", "-2.5"),
    (1500, "0.00E+00", "1500"),
    (datetime.time(13), "h:mm", "13:00"),
]


def test_a_spreadsheets_numbers_are_read_as_it_shows_them(load, tmp_path):
    book = openpyxl.Workbook()
    book.active["B3"], book.active["C3"] = "question", "answer"
    for number, (value, code, _) in enumerate(FORMATTED, 4):
        book.active.cell(number, 2, f"q{number}")
        book.active.cell(number, 3, value).number_format = code
    book.save(tmp_path / "a.xlsx")
    assert [item.solution for item in load("a.xlsx")] == [shown for *_, shown in FORMATTED]


def test_a_fraction_is_refused_where_its_format_cannot_be_read(load, tmp_path, monkeypatch):
    workbook(tmp_path / "a.xlsx", Data=[["question", "answer", "score"], ["q", 14, 0.5]])
    monkeypatch.setattr(spreadsheets, "has_formats", lambda path: False)  # as for .ods and .xls
    assert load("a.xlsx")[0].answers == ("14",)
    with pytest.raises(UserError, match="0.5, which may show as a percentage"):
        load("a.xlsx", columns={"answer": "score"})


def test_parquet(load, tmp_path):
    row = {"question": "Capital?", "answers": {"text": NAMES}, "contexts": ["One.", "Two."]}
    Dataset.from_list([row]).to_parquet(tmp_path / "a.parquet")
    (item,) = load("a.parquet")
    assert (item.answers, item.passage) == (tuple(NAMES), "One.\n\nTwo.")


@pytest.mark.parametrize("name", ["a.xlsx", "a.parquet"])
def test_a_damaged_file_is_refused(load, tmp_path, name):
    (tmp_path / name).write_bytes(b"PK\0\0")
    with pytest.raises(UserError, match=f"Cannot read .*{name} as"):
        load(name)
