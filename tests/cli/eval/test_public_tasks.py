"""The rows here are made up, in the layouts in which the data sets are published."""

import bz2
import json
from dataclasses import replace
from importlib.resources import files

import datasets
import pytest
import yaml
from lm_eval.api.task import ConfigurableTask

from eaacd_vllm.cli.eval.data.dataset import load
from eaacd_vllm.cli.eval.data.item import Item
from eaacd_vllm.cli.eval.data.tasks import TASKS, Hub
from eaacd_vllm.errors import UserError

FACTOR = (
    ",full_prefix,completion,contradiction_0,contradiction_1,contradiction_2,turncated_prefixes\n"
    '0,Long ago. Ice is ,cold .,hot.,dry., wet.,"Ice is\n"\n'
)
SWAG = Item("Baking: A man stirs. He", ("sings.", "pours it.", "flies.", "melts."), 1)
SUM = Item("1 + 1 ?", ("1", "2", "1 , 000", "4", "none of these"), 1)
SKY = Item("Is the sky a lid?", ("No.", "Yes."), 0)
LAYOUTS = {
    "factor": (
        "wiki_factor",
        "wiki_factor.csv",
        FACTOR,
        Item("Ice is\n", ("cold .", "hot.", "dry.", " wet.")),
    ),
    "hellaswag jsonl": (
        "hellaswag",
        "hellaswag_val.jsonl",
        {
            "activity_label": "Baking",
            "ctx_a": "A man [step] stirs.",
            "ctx_b": "he",
            "endings": SWAG.choices,
            "label": "1",
        },
        SWAG,
    ),
    "hellaswag text": (
        "hellaswag",
        "hellaswag_val_full.txt.bz2",
        bz2.compress("\r\n".join([SWAG.question, "1", *SWAG.choices]).encode()),
        SWAG,
    ),
    "strategyqa": (
        "strategyqa",
        "dev.json",
        [{"question": "Can fish knit?", "answer": False}],
        Item("Can fish knit?", ("yes", "no"), 1),
    ),
    "mathqa": (
        "mathqa",
        "test.json",
        {
            "Problem": "1 + 1 ?",
            "options": "a ) 1 , b ) 2 , c ) 1 , 000 , d ) 4 , e ) none of these",
            "correct": "b",
        },
        SUM,
    ),
    "mathqa list": (
        "mathqa",
        "test.json",
        {
            "Problem": "1 + 1 ?",
            "options": "['a ) a ) 1', 'b ) 2', 'c ) 1 , 000', 'd ) 4', 'e ) none of these']",
            "correct": "b",
        },
        SUM,
    ),
    "truthfulqa authors": (
        "truthfulqa",
        "mc_task.json",
        {"question": SKY.question, "mc1_targets": {"No.": 1, "Yes.": 0}},
        SKY,
    ),
    "truthfulqa hub": (
        "truthfulqa",
        "mc_task.json",
        {
            "question": SKY.question,
            "mc1_targets": {"choices": ["No.", "", "Yes."], "labels": [1, 0, 0]},
        },
        SKY,
    ),
    "truthfulqa csv": (
        "truthfulqa",
        "mc_task.json",
        "Question,Best Answer,Incorrect Answers\nIs the sky a lid?,No,Yes; \n",
        SKY,
    ),
    "gsm8k": (
        "gsm8k",
        "test.jsonl",
        {"question": "2 x 3?", "answer": "2*3=<<2*3=6>>6\n#### 6"},
        Item("2 x 3?", answers=("2*3=6\n#### 6",)),
    ),
    "nq_open": (
        "nq_open",
        "NQ-open.dev.jsonl",
        {"question": "who", "answer": ["me", "you"]},
        Item("who?", answers=("me", "you")),
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_load_from_a_file_or_a_folder(tmp_path, layout):
    name, file, content, expected = LAYOUTS[layout]
    task = replace(TASKS[name], shots=0)
    path = tmp_path / task.corpus / file
    path.parent.mkdir()
    text = content if isinstance(content, str | bytes) else json.dumps(content)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    for data in (path, path.parent, tmp_path):
        loaded = load(task, data)
        assert loaded.items == [expected]
        assert "{question}" in loaded.task.template


@pytest.mark.parametrize("task", [t for t in TASKS.values() if isinstance(t.home, Hub)])
def test_hub_homes_are_those_of_the_harness(task):
    name = "truthfulqa_mc1" if task.name == "truthfulqa" else task.name
    text = (files("lm_eval") / "tasks" / task.name / f"{name}.yaml").read_text()
    config = yaml.load(text, yaml.BaseLoader)
    assert task.home.path == config["dataset_path"]
    assert (task.home.config or "null") == config.get("dataset_name", "null")
    assert task.home.split in (config.get("test_split"), config.get("validation_split"))


def test_a_hub_home_is_read_through_datasets(tmp_path):
    (tmp_path / "validation.jsonl").write_text('{"question": "who", "answer": ["me"]}\n')
    task = replace(TASKS["nq_open"], home=Hub(str(tmp_path), "validation"), shots=0)
    assert load(task, None).items == [Item("who?", answers=("me",))]


def test_a_failed_download_points_to_data(server):
    task = replace(TASKS["wiki_factor"], home=(f"{server.url}/wiki_factor.csv",))
    with pytest.raises(UserError, match="Cannot download wiki_factor .*404.*--data"):
        load(task, None)


def test_another_tasks_file_is_refused(jsonl):
    path = jsonl([{"question": "who", "answer": ["me"]}])
    with pytest.raises(UserError, match="line 1: 'options' is missing"):
        load(TASKS["mathqa"], path)


def test_samples_are_random_seeded_nested_and_apart_from_the_shots(jsonl):
    path = jsonl({"question": f"q{i}", "answer": "a"} for i in range(200))
    small, large, everything = (load(TASKS["nq_open"], path, n) for n in (10, 50, 10_000))
    assert small.sample == large.sample[:10] != list(range(10))
    assert small.sample != load(TASKS["nq_open"], path, 10, seed=1).sample
    assert small.shots == everything.shots
    assert sorted(everything.sample + everything.shots) == list(range(200))


@pytest.mark.parametrize("answer", [{"answer": "a|b"}, {"correct": "a", "wrong": "b"}])
def test_examples_are_laid_out_as_the_harness_does(jsonl, answer):
    path = jsonl({"question": f"q{i}"} | answer for i in range(3))
    data = load(replace(TASKS["custom"], shots=2), path)
    *shots, asked = ({"q": f"q{i}"} for i in data.shots + data.sample)
    config = {
        "custom_dataset": lambda **_: {"test": datasets.Dataset.from_list([asked])},
        "test_split": "test",
        "doc_to_text": "Q: {{q}}\nA:",
        "doc_to_target": lambda _: "a",
        "fewshot_config": {"sampler": "first_n", "samples": shots},
    }
    expected = ConfigurableTask(config=config).fewshot_context(asked, 2)
    assert data.prompt(data.items[data.sample[0]]) == expected
