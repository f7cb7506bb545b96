"""The rules of docs/internals/architecture.md about who may use vLLM, and who may import whom."""

import ast
import functools
from pathlib import Path

import pytest

from eaacd_vllm import observers
from eaacd_vllm.declarations import BUILT_IN
from eaacd_vllm.upstream.releases import SUPPORTED

ROOT = Path(__file__).parents[1]
VLLM_SIDE = ("api", "engine", "models", "cpu", "upstream", "plugin.py")
# Importing any of these imports PyTorch.
PYTORCH = {"torch", "triton", "vllm", "transformers", "eaacd_kernels"}
# The parts of observers/grounding that work on tensors. The rest reads text, as the command does.
TENSORS = (
    "observer.py",
    "reader.py",
    "verdicts.py",
    "checker/model.py",
    "checker/speed.py",
)

BASICS = ("errors", "declarations", "options", "messages")
BELOW_BOTH_PROCESSES = (*BASICS, "upstream", "methods", "observers", "models")


@functools.cache
def parsed(path):
    return ast.parse((ROOT / path).read_text(encoding="utf-8"))


def files(*patterns):
    paths = [path.relative_to(ROOT) for pattern in patterns for path in ROOT.glob(pattern)]
    assert paths, patterns
    return sorted(paths)


def nodes(*patterns, without=()):
    for path in files(*patterns):
        if path.parts[1] not in without:
            yield from ((path, node) for node in ast.walk(parsed(path)))


def imported(node):
    if isinstance(node, ast.ImportFrom):
        assert not node.level, "These tests follow only absolute imports."
        return [f"{node.module}.{alias.name}" for alias in node.names]
    return [alias.name for alias in node.names] if isinstance(node, ast.Import) else []


def imports(*patterns, without=()):
    """Each file and each name that it imports, even within a function."""
    code = nodes(*patterns, without=without)
    return [(str(path), name) for path, node in code for name in imported(node)]


def imported_on_load(node):
    """Leaves out the imports that wait for a call, and those for the type checker."""
    is_for_types = isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
    if not is_for_types and not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        yield from imported(node)
        for child in ast.iter_child_nodes(node):
            yield from imported_on_load(child)


def our_files_behind(name):
    """Those that importing `name` runs: the module's, and that of each package around it."""
    parts = name.split(".")
    stems = (Path(*parts[:depth]) for depth in range(1, len(parts) + 1))
    paths = (path for stem in stems for path in (stem / "__init__.py", stem.with_suffix(".py")))
    return [path for path in paths if (ROOT / path).is_file()]


def way_to_pytorch(start):
    """The chain of imports by which loading this file loads PyTorch, or None."""
    chains = [[path] for path in our_files_behind(".".join(start.with_suffix("").parts))]
    seen = set()
    for chain in chains:
        for name in imported_on_load(parsed(chain[-1])):
            if name.split(".")[0] in PYTORCH:
                return " -> ".join(map(str, [*chain, name]))
            new = set(our_files_behind(name)) - seen
            seen |= new
            chains += ([*chain, path] for path in sorted(new))
    return None


def test_only_one_side_imports_vllm():
    others = imports("eaacd_vllm/**/*.py", "kernels/**/*.py", without=VLLM_SIDE)
    assert [(path, name) for path, name in others if name.split(".")[0] == "vllm"] == []


@pytest.mark.parametrize(
    ("folder", "pattern", "but"),
    [
        (".", "*.py", ()),  # vLLM loads the plugin in every process
        ("cli", "**/*.py", ("study/", "tune/checker/")),
        ("observers/grounding", "**/*.py", TENSORS),
    ],
    ids=["top level", "command", "grounding"],
)
def test_what_loads_without_pytorch(folder, pattern, but):
    top = Path("eaacd_vllm", folder)
    paths = files(str(top / pattern))
    light = (path for path in paths if not str(path.relative_to(top)).startswith(but))
    assert [way for way in map(way_to_pytorch, light) if way] == []


def test_an_indirect_import_of_pytorch_is_seen():
    assert way_to_pytorch(Path("tests/support/bots.py"))
    assert way_to_pytorch(Path("tests/support/risk.py")).count("->") > 1


def test_the_server_never_imports_the_command():
    server = imports("eaacd_vllm/**/*.py", "kernels/**/*.py", without=["cli"])
    assert [(path, name) for path, name in server if name.startswith("eaacd_vllm.cli")] == []


def test_the_command_imports_nothing_that_needs_vllm():
    needs_vllm = ("eaacd_vllm.api.", "eaacd_vllm.engine.", "eaacd_vllm.cpu.", "eaacd_vllm.plugin")
    command = imports("eaacd_vllm/cli/**/*.py")
    assert [(path, name) for path, name in command if name.startswith(needs_vllm)] == []


def test_what_the_commands_share_imports_no_command():
    shared = ("eaacd_vllm.cli.common.", "eaacd_vllm.cli.tables.")
    code = imports("eaacd_vllm/cli/common/**/*.py", "eaacd_vllm/cli/tables/**/*.py")
    theirs = ((path, name) for path, name in code if name.startswith("eaacd_vllm.cli."))
    assert [(path, name) for path, name in theirs if not name.startswith(shared)] == []


def test_tests_import_no_benchmark_and_no_other_test():
    def is_forbidden(name):
        parts = name.split(".")
        is_a_test = any(part.startswith("test_") or part == "conftest" for part in parts)
        return parts[0] == "benchmarks" or (parts[0] == "tests" and is_a_test)

    assert [(path, name) for path, name in imports("tests/**/*.py") if is_forbidden(name)] == []


def test_the_tests_folders_mirror_the_source():
    apart = {"compatibility", "deploy", "kernels", "rehearsal"}
    folders = {path.parent.relative_to("tests") for path in files("tests/*/**/test_*.py")}
    strays = {str(folder) for folder in folders if not (ROOT / "eaacd_vllm" / folder).is_dir()}
    assert strays <= apart


def test_benchmarks_and_examples_use_no_private_name():
    def is_private(node):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) != "self":
            return node.attr.startswith("_") and not node.attr.startswith(("__", "_replace"))
        return any("._" in module for module in imported(node))

    others = nodes("benchmarks/**/*.py", "examples/*.py")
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
