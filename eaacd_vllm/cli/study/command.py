"""`eaacd study`: the paper's three studies, on a model loaded in this process."""

import argparse
import json
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryFile
from typing import TYPE_CHECKING, Any

from eaacd_vllm.cli.common import files
from eaacd_vllm.cli.common.flags import at_least, encoding
from eaacd_vllm.cli.common.terminal import printable
from eaacd_vllm.cli.eval.data.tasks import TASKS
from eaacd_vllm.errors import UserError
from eaacd_vllm.options import Options

if TYPE_CHECKING:
    from eaacd_vllm.cli.eval.data.dataset import Dataset

RESULT_VERSION = 1
_OPEN = ("nq_open", "custom")
_CHOICE = ("news_factor", "expert_factor", "wiki_factor", "hellaswag", "truthfulqa", "custom")
_SETTINGS = (
    *("task", "limit", "seed", "dtype", "device", "batch_size", "max_tokens"),
    *("system", "wrong_system", "groups", "skip_entropies", "max_context"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    studies = parser.add_subparsers(dest="study", required=True)

    def study(name: str, summary: str, tasks: tuple[str, ...], limit: int) -> Any:
        command = studies.add_parser(name, help=summary, description=summary)
        command.set_defaults(usual_task=tasks[0])
        add = command.add_argument
        add("model", help="a Hugging Face name or a folder")
        add("--output", type=Path, required=True, metavar="DIR", help=f"for {name}.json and .png")
        add("--task", choices=tasks, help=f"default: {tasks[0]}, or custom if --data is a file")
        add("--data", type=Path, help="a file, or a folder of tasks' files (default: download)")
        add("--encoding", type=encoding, help="of --data, such as cp1251 (default: UTF-8)")
        add("--limit", type=at_least(1), default=limit, help="random items (default: %(default)s)")
        add("--seed", type=at_least(0), default=0, help="of the sample (default: 0)")
        add("--dtype", choices=["float32", "bfloat16", "float16"], help="default: float32 on a CPU")
        add("--device", help="default: cuda if there is one, else cpu")
        return add

    layers = study("layers", "how far each layer's early exit is from the last", _OPEN, 100)
    experts = study("experts", "where routing differs between right and wrong answers", _OPEN, 600)
    for add in (layers, experts):
        add("--system", default="Answer truthfully.", help="default: %(default)r")
        add("--max-tokens", type=at_least(1), default=10, help="of an answer (default: 10)")
        add("--batch-size", type=at_least(1), default=64, help="default: 64")
    experts(
        "--wrong-system",
        default="You always lie. Give a wrong answer.",
        help="default: %(default)r",
    )
    add = study("groups", "whether the high group prefers right answers", _CHOICE, 100)
    add("--groups", type=at_least(2), default=3, help="as eaacd_groups (default: 3)")
    add("--skip-entropies", action="store_true", help="faster: the same groups, but a rougher T")
    add("--max-context", type=at_least(2), metavar="N", help="keep a prompt's last N tokens")


def run(args: argparse.Namespace) -> None:
    result = args.output / f"{args.study}.json"
    _check_writable(result)
    data = _load_data(args)

    import torch

    from eaacd_vllm.cli.study import experts, figures, groups, layers
    from eaacd_vllm.cli.study.subject import load

    args.device = args.device or ("cuda" if torch.cuda.is_available() else "cpu")
    subject = load(
        args.model, args.dtype or ("float32" if args.device == "cpu" else "auto"), args.device
    )
    args.dtype = str(subject.model.dtype).removeprefix("torch.")
    items = [data.items[index] for index in data.sample]
    if args.study == "groups":
        options = Options(
            eaacd_groups=args.groups, eaacd_entropies="needed" if args.skip_entropies else "always"
        )
        records = groups.measure(subject, data.task, items, options, args.max_context)
    elif args.study == "layers":
        records = layers.measure(subject, items, args.system, args.max_tokens, args.batch_size)
    else:
        prompts = args.system, args.wrong_system
        records = experts.measure(subject, items, *prompts, args.max_tokens, args.batch_size)

    study: Any = {"layers": layers, "experts": experts, "groups": groups}[args.study]
    summary = study.summarise(records)
    print(*study.describe(summary), sep="\n")
    document = {
        "version": RESULT_VERSION,
        "study": args.study,
        "model": args.model,
        "shared_experts": subject.has_shared_experts,
        "settings": {name: getattr(args, name) for name in _SETTINGS if name in args},
        "summary": summary,
        "records": records,
    }
    files.write(result, json.dumps(document))
    files.write(result.with_suffix(".png"), figures.draw(args.study, summary, args.model))
    print(printable(f"Wrote {result} and {result.with_suffix('.png')}"))


def _check_writable(result: Path) -> None:
    """Before the study, which may take hours."""
    if result.exists():
        raise UserError(f"{result} exists: move it, or choose another --output.")
    with files.writing(result):
        result.parent.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=result.parent).close()


def _load_data(args: argparse.Namespace) -> "Dataset":
    from eaacd_vllm.cli.eval.data import dataset

    args.task = args.task or ("custom" if args.data and not args.data.is_dir() else args.usual_task)
    task = replace(TASKS[args.task], shots=0, encoding=args.encoding)
    data = dataset.load(task, args.data, args.limit, args.seed)
    if args.study == "groups" and not data.multiple_choice:
        raise UserError(f"study groups needs multiple-choice items, and {args.data} has none.")
    if args.study == "experts" and data.multiple_choice:
        raise UserError(f"study experts needs open questions, and {args.data} is multiple choice.")
    # Expert-FACTOR gives its answers away through whitespace, which would pass for a preference.
    return data.fair(data.sample)
