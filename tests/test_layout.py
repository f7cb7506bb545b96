"""The rules of docs/architecture.md about who may use vLLM, and who may import whom."""

import ast
from pathlib import Path

import pytest

from eaacd_vllm.declarations import BUILT_IN

ROOT = Path(__file__).parents[1]
VLLM_SIDE = ("api", "engine", "models", "cpu", "plugin.py")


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
        ("eaacd_vllm/methods", ("errors", "declarations", "options", "methods")),
        ("eaacd_vllm/models", ("errors", "declarations", "options", "methods", "models")),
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
