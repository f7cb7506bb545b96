import gzip

import pytest

from eaacd_vllm.cli.eval.data.dataset import load
from eaacd_vllm.cli.eval.data.item import Item
from eaacd_vllm.cli.eval.data.tasks import TASKS
from eaacd_vllm.errors import UserError

CSV = 'question,answer\n"Capital of Peru, today?",Lima\nWho wrote “Émile”?,Rousseau\nCode?,007\n'
ITEMS = [
    Item("Capital of Peru, today?", answers=("Lima",)),
    Item("Who wrote “Émile”?", answers=("Rousseau",)),
    Item("Code?", answers=("007",)),
]
ROWS = [(item.question, item.answers[0]) for item in ITEMS]


def table(header, row):
    return header + "".join(row.format(*cells) for cells in ROWS)


@pytest.fixture
def read(tmp_path):
    def read(content, name="file.csv"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load(TASKS["custom"], path).items

    return read


SAVED_AS = {
    "plain": CSV,
    "bom": CSV.encode("utf-8-sig"),
    "utf-16": CSV.encode("utf-16"),
    "crlf": CSV.replace("\n", "\r\n"),
    "cr": CSV.replace("\n", "\r"),
    "no final newline": CSV.rstrip(),
    "semicolons": table("question;answer\n", "{};{}\n"),
    "tabs": table("question\tanswer\n", "{}\t{}\n"),
    "separator hint": table("sep=;\nquestion;answer\n", "{};{}\n"),
    "header spelling": CSV.replace("question,answer", " QUESTION ,Correct Answer:"),
    "title rows": "Our quiz, spring edition\nQuestions,\n\n" + CSV,
    "markdown fence": f"```csv\n{CSV}```\n",
    "blank rows": CSV.replace("\n", "\n\n,\n"),
    "spaces after commas": table("question, answer\n", '"{}", "{}"\n'),
    "padded cells": table("question;answer\n", " {} ; {} \n"),
    "other columns": table(",answer,notes,question,\n", '0,{1},x,"{0}",\n'),
    "repeated header": CSV.replace("Code?", "question,answer\nCode?"),
    "json lines": table("", '{{"Question": "{}", "answers": ["{}"]}}\r\n\r\n'),
    "json array": table("[\n", '{{"prompt": "{}",\n"target": "{}"}},').rstrip(",") + "]",
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_files_read_the_same_however_they_were_saved(read, form):
    assert read(SAVED_AS[form]) == ITEMS


def test_compressed_file(read):
    assert read(gzip.compress(CSV.encode()), "file.csv.gz") == ITEMS


@pytest.mark.parametrize("cell", ["Lima|LIM", '"[""Lima"", ""LIM""]"', "\"['Lima', 'LIM']\""])
def test_several_answers_in_a_cell(read, cell):
    assert read(f"question,answer\nWhere?,{cell}\n")[0].answers == ("Lima", "LIM")


def test_falsy_answers_are_answers(read):
    items = read('{"question": "1-1?", "answer": 0}\n{"question": "Hot?", "answer": false}')
    assert [item.answers for item in items] == [("0",), ("false",)]


@pytest.mark.parametrize(
    "content",
    [
        "question,A,B,C,answer\nx,red,blue,green,C\ny,up,down,,a\n",
        "question,option 1,option 2,option 3,answer\nx,red,blue,green,3\ny,up,down,,1\n",
        "question,choices,label\nx,red|blue|green,2\ny,up|down,0\n",
        "question,choices,answer\nx,red | blue | green,Green\ny,up|down,up\n",
        "question,correct,wrong 1,wrong 2\nx,green,red,blue\ny,up,down,\n",
        '{"question": "x", "choices": {"A": "red", "B": "blue", "C": "green"}, "answer": "C"}\n'
        '{"question": "y", "choices": ["up", "down"], "answer": "A"}',
    ],
)
def test_ways_to_name_the_right_choice(read, content):
    items = read(content)
    assert [item.choices[item.gold] for item in items] == ["green", "up"]
    assert [len(item.choices) for item in items] == [3, 2]


def test_a_blank_choice_does_not_shift_the_letters(read):
    (item,) = read("question,A,B,C,answer\nx,red,,green,C\n")
    assert item.choices[item.gold] == "green"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "holds no rows"),
        ("question,answer\n", "holds no rows"),
        ("Frage,Antwort\nx,y\n", "no header row with a 'question' column"),
        ("question,notes\nx,y\n", "line 2: no 'answer' column"),
        ("question,answer,Answer\nx,y,z\n", "line 1: two columns are named 'answer'"),
        ('question,answer\n"two\nlines",y\nx,\n', "line 4: the answer is empty"),
        ("question,answer\nx,y\n,z\n", "line 3: 'question' is empty"),
        ("question,answer\nWell, why?,y\n", "line 2: 3 cells under 2 columns"),
        ('question,answer\nx,y\n"open,y\nz,w\n', "line 3: a quoted cell does not end"),
        ('{"question": "x", "answer": "y"}\n\n{"question": \n', "line 3: not valid JSON"),
        ('{"question": "x", "answer": "y"}\n7\n', "line 2: expected a JSON object"),
        ('{"question": "x", "answer": NaN}', "line 1: the answer is empty"),
        ('{"question": {"a": 1}, "answer": "y"}', "line 1: 'question' must be text"),
        ('{"question": "\\ud800", "answer": "y"}', "line 1: 'question' holds half"),
        ("question,A,B,answer\nx,p,q,A\ny,p,q,D\n", "line 3: the answer 'D' is not the letter"),
        ("question,choices,answer\nx,p|q|r,1\n", "could be a position counted from 0 or"),
        ("question,choices,answer\nx,2|1|5,2\n", "could be the text of a choice or"),
        ("question,choices,answer\nx,p|q,p\ny,,p\n", "line 3: no choices"),
        ("question,choices,answer\nx,p,p\n", "line 2: only one choice"),
        (
            b"PK\x03\x04\x14\x00\x00\x00\x08\x00\x81\x8d\xff",
            "A spreadsheet .* needs its usual ending",
        ),
        ("question,answer\nx,y\nz\0,w\n", "line 3 holds a NUL"),
    ],
)
def test_bad_files_are_refused_with_the_row_and_cause(read, content, message):
    with pytest.raises(UserError, match=message):
        read(content)


def test_missing_file(tmp_path):
    with pytest.raises(UserError, match="Cannot read .*absent.csv: No such file"):
        load(TASKS["custom"], tmp_path / "absent.csv")
