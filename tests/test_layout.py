"""The rules of docs/architecture.md about who may use vLLM, and who may import whom."""

import ast
from pathlib import Path

import pytest

from eaacd_vllm import observers
from eaacd_vllm.declarations import BUILT_IN
from eaacd_vllm.upstream.releases import SUPPORTED

ROOT = Path(__file__).parents[1]
VLLM_SIDE = ("api", "engine", "models", "cpu", "upstream", "plugin.py")

BASICS = ("errors", "declarations", "options", "messages")
BELOW_BOTH_PROCESSES = (*BASICS, "upstream", "methods", "observers", "models")


def nodes(*patterns, without=()):
    paths = [path.relative_to(ROOT) for pattern in patterns for path in ROOT.glob(pattern)]
    assert paths
    for path in paths:
        if path.parts[1] not in without:
            yield from ((path, node) for node in ast.walk(ast.parse((ROOT / path).read_text())))


def imported(node):
    if isinstance(node, ast.ImportFrom):
        return [f"{node.module}.{alias.name}" for alias in node.names]
    return [alias.name for alias in node.names] if isinstance(node, ast.Import) else []


def test_only_one_side_imports_vllm():
    others = nodes("eaacd_vllm/**/*.py", "kernels/**/*.py", without=VLLM_SIDE)
    assert [path for path, n in others if any(m.split(".")[0] == "vllm" for m in imported(n))] == []


def test_benchmarks_and_examples_use_no_private_name():
    def is_private(node):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) != "self":
            return node.attr.startswith("_") and not node.attr.startswith("__")
        return any("._" in module for module in imported(node))

    others = nodes("benchmarks/*.py", "examples/*.py")
    assert [(path, node.lineno) for path, node in others if is_private(node)] == []


@pytest.mark.parametrize(
    ("folder", "may_import"),
    [
        ("kernels", ()),
        ("eaacd_vllm/upstream", ("errors", "upstream")),
        ("eaacd_vllm/methods", (*BASICS, "methods")),
        ("eaacd_vllm/observers", (*BASICS, "observers")),
        ("eaacd_vllm/models", BELOW_BOTH_PROCESSES),
        ("eaacd_vllm/engine", (*BELOW_BOTH_PROCESSES, "engine")),
    ],
)
def test_imports_point_one_way(folder, may_import):
    names = (name.split(".") for _, node in nodes(f"{folder}/**/*.py") for name in imported(node))
    assert {name[1] for name in names if name[0] == "eaacd_vllm"} <= set(may_import)


def test_kernels_does_not_shadow_the_hugging_face_package():
    assert not (ROOT / "kernels/__init__.py").exists()


@pytest.mark.parametrize(("one", "other"), [("api", "engine"), ("engine", "api")])
def test_the_two_processes_do_not_import_each_other(one, other):
    names = (name for _, node in nodes(f"eaacd_vllm/{one}/**/*.py") for name in imported(node))
    assert [name for name in names if name.startswith(f"eaacd_vllm.{other}")] == []


def test_neither_process_names_a_method():
    methods = {declared.name for declared in BUILT_IN}
    options = {key for declared in BUILT_IN for key in (*declared.keys, declared.amateur) if key}

    def names_one(node):
        if isinstance(node, ast.Constant):
            return node.value in methods | options
        parts = [name.split(".") for name in imported(node)]
        modules = {part[2] for part in parts if part[:2] == ["eaacd_vllm", "methods"]}
        return getattr(node, "attr", None) in options or bool(modules & methods)

    code = nodes("eaacd_vllm/api/**/*.py", "eaacd_vllm/engine/**/*.py")
    assert [(str(path), node.lineno) for path, node in code if names_one(node)] == []


def test_the_engine_knows_no_method_or_observer_by_its_types():
    """It may use only the bases, and the `methods` package's function that builds them all."""
    code = nodes("eaacd_vllm/engine/**/*.py")
    names = {name for _, node in code for name in imported(node)}
    theirs = {name for name in names if name.split(".")[1:2] in (["methods"], ["observers"])}
    bases = ("methods.base.", "methods.head.", "methods.offered_methods", "observers.base.")
    allowed = tuple(f"eaacd_vllm.{base}" for base in (*bases, "observers.channel"))
    assert {name for name in theirs if not name.startswith(allowed)} == set()


def test_the_engine_does_not_branch_on_what_a_method_returns():
    def looks_into_a_result(node):
        is_type_test = isinstance(node, ast.Call) and getattr(node.func, "id", "") == "isinstance"
        return getattr(node, "attr", None) == "decision" or (
            is_type_test and ast.unparse(node.args[1]).endswith(("Decision", "Contrast"))
        )

    code = nodes("eaacd_vllm/engine/**/*.py")
    assert [(str(path), node.lineno) for path, node in code if looks_into_a_result(node)] == []


def test_the_engine_names_no_observer():
    names = {declared.name for declared in observers.BUILT_IN}
    option_sets = (x for each in observers.BUILT_IN for x in (each.options, each.startup) if x)
    names |= {key for options in option_sets for key in options.model_fields}
    code = nodes("eaacd_vllm/engine/**/*.py")
    used = ((path, getattr(n, "attr", None) or getattr(n, "value", None)) for path, n in code)
    assert [(str(path), name) for path, name in used if name in names] == []


def test_only_one_module_tests_the_release():
    code = nodes("eaacd_vllm/**/*.py")
    texts = ((path, node.value) for path, node in code if isinstance(node, ast.Constant))
    assert {path.name for path, text in texts if text in SUPPORTED} == {"releases.py"}
