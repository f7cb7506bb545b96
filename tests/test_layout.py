"""The rules of docs/architecture.md about who may use vLLM, and how."""

import ast
from pathlib import Path

ROOT = Path(__file__).parents[1]
MAY_USE_PRIVATE_NAMES = ("engine", "models", "cpu", "plugin.py")


def nodes_outside(*parts):
    for path in [*ROOT.glob("eaacd_vllm/**/*.py"), *ROOT.glob("kernels/**/*.py")]:
        if (name := path.relative_to(ROOT)).parts[1] not in parts:
            yield from ((name, node) for node in ast.walk(ast.parse(path.read_text())))


def imported(node):
    if isinstance(node, ast.ImportFrom):
        return [f"{node.module}.{alias.name}" for alias in node.names]
    return [alias.name for alias in node.names] if isinstance(node, ast.Import) else []


def test_only_the_server_side_imports_vllm():
    nodes = nodes_outside(*MAY_USE_PRIVATE_NAMES, "api")
    assert [path for path, n in nodes if any(m.split(".")[0] == "vllm" for m in imported(n))] == []


def test_the_api_uses_no_private_name():
    def is_private(node):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) != "self":
            return node.attr.startswith("_") and not node.attr.startswith("__")
        return any("._" in module for module in imported(node))

    nodes = [
        (path, n) for path, n in nodes_outside(*MAY_USE_PRIVATE_NAMES) if path.parts[1] == "api"
    ]
    assert nodes
    assert [(path, node.lineno) for path, node in nodes if is_private(node)] == []


def test_kernels_does_not_shadow_the_hugging_face_package():
    assert not (ROOT / "kernels/__init__.py").exists()
