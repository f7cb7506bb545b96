"""Our Triton kernels, as the start-ups launched them, compiled for every card."""

import ast
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest

import eaacd_kernels
import eaacd_vllm
from tests.rehearsal import cases
from tests.rehearsal.cards import CARDS
from tests.rehearsal.compiling import needs

pytestmark = pytest.mark.rehearsal

REGISTERS, TENSOR_MEMORY_COLUMNS = 65_536, 512
# These multiply tiles, so their shared memory and instructions differ from card to card.
ON_TENSOR_CORES = {"_attend_kernel", "_attention_weights_kernel", "_expert_entropy_kernel"}


@pytest.fixture(scope="module")
def launches(started):
    return list(dict.fromkeys(launch for case in cases.CASES for launch in started(case).kernels))


@pytest.fixture(scope="module")
def compiler():
    with ProcessPoolExecutor(cases.JOBS, multiprocessing.get_context("spawn")) as pool:
        yield pool


def kind_of(launch):
    """A latent or an FP8 cache compiles the same source into quite another kernel."""
    return launch.name, bool(launch.kwargs.get("REST")), bool(launch.kwargs.get("FP8"))


def share_of(launches, card):
    """CI's: each card compiles every fifth kind, and those on tensor cores, in one variant."""
    turn, chosen = list(CARDS).index(card), []
    for index, kind in enumerate(sorted(set(map(kind_of, launches)))):
        if kind[0] in ON_TENSOR_CORES or index % len(CARDS) == turn:
            variants = [launch for launch in launches if kind_of(launch) == kind]
            chosen.append(variants[turn * len(variants) // len(CARDS)])
    return chosen


def test_every_kernel_was_launched(launches):
    written = {
        node.name
        for package in (eaacd_kernels, eaacd_vllm)
        for path in Path(package.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.FunctionDef)
        and node.decorator_list
        and node.name.endswith("_kernel")
    }
    assert {launch.name for launch in launches} == written


@pytest.mark.parametrize("name", CARDS)
def test_kernels_compile_and_fit(launches, compiler, show, name):
    card, chosen = CARDS[name], launches if cases.FULL else share_of(launches, name)
    found = list(compiler.map(needs, chosen, [card] * len(chosen)))
    spilling = {launch.name for launch, need in zip(chosen, found, strict=True) if need.spilled}
    row = {
        "target": f"sm_{card.sm}",
        "variants": len(chosen),
        "most shared bytes": max(need.shared for need in found),
        "allowed": card.shared_kib << 10,
        "most spilled bytes": max(need.spilled for need in found),
        "spilling": " ".join(sorted(spilling)),
    }
    show("Kernels", row)

    for launch, need in zip(chosen, found, strict=True):
        assert need.shared <= card.shared_kib << 10, launch
        assert need.registers <= REGISTERS, launch
        assert need.tensor_memory <= TENSOR_MEMORY_COLUMNS, launch
        assert need.tensor_cores or launch.name not in ON_TENSOR_CORES, launch
        assert not need.tf32, launch
