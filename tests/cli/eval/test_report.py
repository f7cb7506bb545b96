"""The page and the sheet, from given replies."""

import csv
from dataclasses import replace

import lxml.html
import pytest

from eaacd_vllm.cli.eval.data.dataset import PUBLISHED, Dataset
from eaacd_vllm.cli.eval.data.item import Item
from eaacd_vllm.cli.eval.data.tasks import TASKS
from eaacd_vllm.cli.eval.report import items_csv, page
from eaacd_vllm.cli.eval.report.results import Report
from eaacd_vllm.cli.eval.report.summary import summarise
from eaacd_vllm.cli.eval.report.verdict import verdict
from eaacd_vllm.cli.eval.run.asker import Reply
from eaacd_vllm.cli.eval.run.grading import grade_answer
from eaacd_vllm.cli.tables import sheet
from tests.support.browser import dump_dom, measured, printed

SCRIPT = "</td><script>document.title = 'run'</script><img src=x>"


def report_of(items, template="{question}", **replies):
    """A reply that ends in "…" was cut off."""
    task = replace(TASKS["custom"], unanswerable=True, template=template)
    data = Dataset(task, {PUBLISHED: items}, [], [], list(range(len(items))))
    outcomes = {
        method: [
            grade_answer(task, item, Reply(text, -1.0, 0.0, cut=text.endswith("…")))
            for item, text in zip(items, texts, strict=True)
        ]
        for method, texts in replies.items()
    }
    tasks = summarise(data, {PUBLISHED: outcomes})
    return Report(model="a/model", settings={}, methods={}, verdict=verdict(tasks), tasks=tasks)


def everywhere(text):
    item = Item(text, answers=(text,), passage=text, id=text)
    report = report_of([item], template=text, plain=[text])
    texts = {"system": text, "data": text, "decline": [text]}
    return report.model_copy(update={"settings": texts, "warnings": [text], "model": text})


def test_markup_stays_text_in_a_browser(tmp_path):
    path = tmp_path / "report.html"
    path.write_text(page.render(everywhere(SCRIPT)), encoding="utf-8")
    document = dump_dom(path)
    assert not document.xpath("//script | //*[@href] | //*[@src][not(starts-with(@src, 'data:'))]")
    for name in ("id", "question", "expected", "reply", "warning"):
        assert SCRIPT in document.find_class(name)[0].text_content()
    assert document.get_element_by_id("setup").text_content().count(SCRIPT) == 5


@pytest.mark.parametrize(
    ("text", "cell"),
    [
        *((text, f"'{text}") for text in ("=1+1", "+1", "-2+3", "@SUM(A1)")),
        *((text, f"'{text}") for text in ("007", "3/4", "1e5", "13:00", "MAR-1", "1" * 16)),
        *((text, text) for text in (SCRIPT, 'a,"b"\n=1+1', "São\u00a0Paulo", "8443", "45 days")),
        ("a\x00\rb", "a\\x00\\rb"),
    ],
)
def test_a_cell_stays_text_in_the_sheet(tmp_path, text, cell):
    items_csv.write(everywhere(text).tasks, tmp_path, pytest.fail)
    assert (tmp_path / "items.csv").read_bytes().startswith(b'\xef\xbb\xbf"id"')
    with (tmp_path / "items.csv").open(encoding="utf-8-sig", newline="") as file:
        (row,) = csv.DictReader(file)
    assert [row[name] for name in ("id", "question", "expected", "reply", "passage")] == [cell] * 5


def test_a_formula_after_white_space_is_guarded_and_a_cell_fits_excel():
    assert sheet.as_text("\t =1+1") == "'\t =1+1"
    assert len(sheet.as_text("x" * 40_000)) <= 32_767


@pytest.mark.parametrize(
    ("choice", "shown"), [("all", "123"), ("failed-0", "23"), ("failed-1", "2"), ("differs", "3")]
)
def test_the_filters_in_a_browser(tmp_path, choice, shown):
    items = [Item(f"q{n}", answers=("yes",)) for n in range(3)]
    html = page.render(report_of(items, plain=["yes", "no", "no"], eaacd=["Yes.", "nay", "yes"]))
    script = f"""
        document.querySelector('[value={choice}]').click();
        const visible = [...document.querySelectorAll('.id')].filter(id => id.checkVisibility());
        return visible.map(id => id.textContent).join('');"""
    assert measured(html, tmp_path, script, 1000, 700) == shown


@pytest.mark.parametrize("screen", [(1280, 700), (360, 640)], ids=["desktop", "phone"])
def test_the_first_screen_has_the_three_counts_and_says_how_they_were_found(tmp_path, screen):
    items = [Item(f"q{n}", answers=("no",) if n < 4 else ()) for n in range(6)]
    replies = ["No.", "We don't accept PayPal", "no", "no", "I don't know", "Not sure."]
    script = """return ["counts", "grading"].map(id => document.getElementById(id))
        .filter(p => p.getBoundingClientRect().bottom < innerHeight).map(p => p.textContent)"""
    html = page.render(report_of(items, plain=replies, cad=replies))
    counts, grading = measured(html, tmp_path, script, *screen)
    assert "3 right, 2 declined and 1 that matched no accepted answer." in counts
    assert "cad got 3. That is too few" in counts
    assert "graded by matching text" in grading
    text = " ".join(lxml.html.fromstring(html).body.text_content().split())
    assert "made up" not in text.lower() and "dashed" not in text
    assert all(term in text for term in ("cad is context-aware", "Points are", "is cut off if"))


def test_a_print_has_the_passages_and_splits_no_question(tmp_path):
    items = [Item(f"Ask{n}x", answers=("a",), passage=f"Text{n}x " * 40) for n in range(14)]
    replies = [f"Said{n}x" for n in range(14)]
    path = tmp_path / "report.html"
    path.write_text(page.render(report_of(items, plain=replies, cad=replies)), encoding="utf-8")
    sheets = printed(path)
    assert len(sheets) > 2
    for n in range(14):
        (sheet_,) = (text for text in sheets if f"Ask{n}x" in text)
        assert (sheet_.count(f"Text{n}x"), sheet_.count(f"Said{n}x")) == (40, 2)


def test_a_filtered_print_says_what_it_leaves_out(tmp_path):
    items = [Item(f"Ask{n}x", answers=("yes",)) for n in range(2)]
    html = page.render(report_of(items, plain=["yes", "no"])).replace(" checked>", ">")
    path = tmp_path / "report.html"
    path.write_text(html.replace('"failed-0">', '"failed-0" checked>'), encoding="utf-8")
    text = " ".join(printed(path))
    assert "where plain fails (1)" in text and "left out of this print" in text
    assert "Ask1x" in text and "Ask0x" not in text and "all (2)" not in text


def test_the_page_says_when_declines_were_not_looked_for():
    report = report_of([Item("q", answers=("yes",))], plain=["yes"])
    assert "not looked for" not in report.grading
    report.tasks[0].methods[0].made_up = None
    assert "Declines and made-up answers were not looked for" in page.render(report)


def test_the_page_gives_each_rate_for_both_kinds_of_row():
    items = [Item(f"q{n}", answers=("yes",) if n < 4 else ()) for n in range(6)]
    replies = ["yes", "yes", "I don't know", "no", "Not sure.", "7"]
    document = lxml.html.fromstring(page.render(report_of(items, plain=replies)))
    rates = {
        name: [cell.text for cell in document.find_class(name)[0].iter("b")]
        for name in ("answerable", "unanswerable")
    }
    assert rates == {
        "answerable": ["50.0%", "25.0%", "25.0%"],
        "unanswerable": ["50.0%", "50.0%"],  # none could be right
    }


@pytest.mark.parametrize(
    ("plain", "blamed"),
    [
        (["It is…"] * 14 + ["yes"] * 26, True),
        (["no"] * 14 + ["yes…"] * 26, False),  # cut only once they were right
        (["no"] * 13 + ["It is…"] + ["yes"] * 26, False),  # too few to matter
    ],
)
def test_the_verdict_says_when_terseness_could_explain_a_gain(plain, blamed):
    items = [Item(f"q{n}", answers=("yes",)) for n in range(40)]
    report = report_of(items, plain=plain, eaacd=["yes"] * 40)
    assert "eaacd beats plain" in report.verdict
    assert ("--max-tokens could explain that: it cut off 14 of plain's" in report.verdict) is blamed
    assert ("--max-tokens" in report.verdict) is blamed
    share = report.tasks[0].methods[0].cut_short.value
    assert share == sum(text.endswith("…") for text in plain) / 40
