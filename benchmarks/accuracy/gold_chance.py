"""Does a method make a sampled answer less likely to be right?

python -m benchmarks.accuracy.gold_chance --data DATA --output results/gold_chance

The measure is the chance that a sample begins with the item's first accepted answer. It is the
product of that answer's token probabilities, so it has none of the noise that sampling would add.
The engine returns each position's whole distribution, which makes every temperature exact.
An interrupted run resumes from the files in the output folder.
"""

import argparse
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.special import log_softmax
from scipy.stats import sem, t

import eaacd_vllm
from benchmarks.harness import print_table, save
from benchmarks.speed.chat import GRANITE
from eaacd_vllm.cli.common.stats import Estimate, design_effect, holm
from eaacd_vllm.cli.eval.data import dataset
from eaacd_vllm.cli.eval.data.tasks import TASKS

TEMPERATURES = (1.0, 0.7)
SEED = 1
BATCH = 40


class Study(NamedTuple):
    task: str
    items: int
    methods: dict[str, dict[str, Any]]


# Prompt scores are flattened by default, so `off` gives what a sampled token gets by default.
STUDIES = (
    Study(
        "nq_open",
        1200,
        {
            "plain": {"decoding": "plain"},
            "eaacd": {"decoding": "eaacd", "eaacd_flatten": "off"},
            "eaacd:flatten=on": {"decoding": "eaacd", "eaacd_flatten": "on"},
            "dola": {"decoding": "dola"},
        },
    ),
    Study("squad2", 200, {"plain": {"decoding": "plain"}, "cad": {"decoding": "cad"}}),
)


class Question(NamedTuple):
    prompt: str
    answer: str
    passage: str


def questions(study: Study, data: Path) -> tuple[list[Question], list[int]]:
    """A random sample of the answerable ones, and which of them share a passage."""
    found = dataset.load(TASKS[study.task], data, seed=SEED)
    answerable = [index for index in found.sample if found.items[index].answerable]
    found = found.fair(answerable[: study.items])
    items = (found.items[index] for index in found.sample)
    return [Question(found.prompt(i), f" {i.solution}", i.passage) for i in items], found.groups


def chances(llm: Any, batch: list[Question], options: dict[str, Any]) -> Iterator[list[float]]:
    """For each question, the chance of its answer at each temperature."""
    from vllm import SamplingParams

    encode, vocab = llm.get_tokenizer().encode, llm.model_config.get_vocab_size()
    prompts, answers, params = [], [], []
    for question in batch:
        context, whole = encode(question.prompt), encode(question.prompt + question.answer)
        assert whole[: len(context)] == context, question
        prompts.append({"prompt_token_ids": whole})
        answers.append(whole[len(context) :])
        params.append(
            SamplingParams(
                max_tokens=1,
                temperature=0,
                prompt_logprob_start=len(context) - 1,
                prompt_logprob_token_ids=np.tile(np.arange(vocab), (len(answers[-1]), 1)),
                skip_reading_prefix_cache=False,
                extra_args=options | ({"passage": question.passage} if question.passage else {}),
            )
        )
    for answer, output in zip(answers, llm.generate(prompts, params, use_tqdm=False), strict=True):
        logprobs, rows = output.prompt_token_id_logprobs.astype(float), range(len(answer))
        yield [np.exp(log_softmax(logprobs / h, -1)[rows, answer].sum()) for h in TEMPERATURES]


def measure(llm: Any, study: Study, asked: list[Question], path: Path) -> np.ndarray:
    """[questions, methods, temperatures]"""
    done = json.loads(path.read_text()) if path.exists() else []
    for start in range(len(done), len(asked), BATCH):
        batch = asked[start : start + BATCH]
        by_method = [list(chances(llm, batch, options)) for options in study.methods.values()]
        done += np.swapaxes(by_method, 0, 1).tolist()
        path.write_text(json.dumps(done))
        print(f"{study.task}: {len(done)} of {len(asked)}", flush=True)
    return np.array(done)


def mean(values: np.ndarray, groups: list[int]) -> tuple[Estimate, float]:
    """With Student's 95% interval, and the p-value of its being 0."""
    error, freedom = sem(values) * design_effect(values, groups) ** 0.5, len(values) - 1
    estimate = Estimate(values.mean(), *t.interval(0.95, freedom, values.mean(), error))
    return estimate, 2 * t.sf(abs(values.mean()) / error, freedom)


def summary(study: Study, found: np.ndarray, groups: list[int]) -> Iterator[dict[str, Any]]:
    for column, temperature in enumerate(TEMPERATURES):
        plain, *others = found[:, :, column].T
        for method, values in zip(list(study.methods)[1:], others, strict=True):
            difference, p_value = mean(values - plain, groups)
            yield {
                "task": f"{study.task}, {len(found):,}",
                "temperature": temperature,
                "method": method,
                "plain, %": f"{100 * plain.mean():.2f}",
                "minus plain": difference.format("+z.2f", 100),
                "p": p_value,
            }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--output", type=Path, required=True)
    args = parser.parse_args()

    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    eaacd_vllm.register()
    from vllm import LLM

    sizes = {"max_model_len": 1024, "block_size": 4, "max_logprobs": -1}
    llm = LLM(args.model, decoding="eaacd,cad,dola", dtype=args.dtype, **sizes)
    args.output.mkdir(parents=True, exist_ok=True)
    rows, raw = [], {}
    for study in STUDIES:
        asked, groups = questions(study, args.data)
        found = measure(llm, study, asked, args.output / f"{study.task}.json")
        rows += summary(study, found, groups)
        raw[study.task] = {
            f"{method} at {temperature}": " ".join(f"{x:.4g}" for x in found[:, index, column])
            for index, method in enumerate(study.methods)
            for column, temperature in enumerate(TEMPERATURES)
        }
    for row, adjusted in zip(rows, holm([row.pop("p") for row in rows]), strict=True):
        row["p, Holm"] = adjusted
    print_table(rows)
    save(args.output / "gold_chance.json", model=args.model, dtype=args.dtype, rows=rows, raw=raw)


if __name__ == "__main__":
    main()
