import json
import shutil

import pytest

from eaacd_vllm.cli.main import main
from tests.support.command import refusal_of

pytestmark = pytest.mark.slow

OPEN = [{"question": f"Question {n}", "answer": "unguessable"} for n in range(3)]
CHOICE = [{"question": f"Question {n}", "choices": ["yes", "no"], "answer": "no"} for n in range(3)]


@pytest.fixture
def study(tmp_path):
    def run(name, model, rows, *flags):
        data = tmp_path / "questions.json"
        data.write_text(json.dumps(rows))
        output = tmp_path / "out"
        main([*map(str, ["study", name, model, "--data", data, "--output", output, *flags])])
        return json.loads((output / f"{name}.json").read_text())

    return run


@pytest.fixture
def refusal(study, capsys):
    return refusal_of(study, capsys)


@pytest.fixture
def edited(checkpoint, tmp_path):
    """A copy of a checkpoint with changes to its config."""

    def copy(name, **changes):
        folder = shutil.copytree(checkpoint(name), tmp_path / name)
        config = folder / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | changes))
        return folder

    return copy


@pytest.mark.parametrize("name, rows", [("layers", OPEN), ("experts", OPEN), ("groups", CHOICE)])
@pytest.mark.parametrize(
    "family, dtype, limit", [("granite", "float32", 1), ("deepseek", "bfloat16", 2)]
)
def test_writes_json_and_a_figure(study, checkpoint, tmp_path, name, rows, family, dtype, limit):
    result = study(name, checkpoint(family), rows, "--limit", limit, "--dtype", dtype)
    assert (result["version"], result["study"], len(result["records"])) == (1, name, limit)
    assert result["settings"]["dtype"] == dtype
    assert result["shared_experts"] == (family == "deepseek")
    assert (tmp_path / "out" / f"{name}.png").read_bytes().startswith(b"\x89PNG")


def test_says_so_when_no_answer_flips(study, checkpoint, capsys):
    assert study("experts", checkpoint("granite"), OPEN)["summary"]["flipped"] is None
    assert "No answer flipped" in capsys.readouterr().out


def test_a_base_model_needs_no_chat_template(study, edited):
    folder = edited("granite")
    (folder / "chat_template.jinja").unlink()
    assert study("layers", folder, OPEN)["summary"]["questions"] == 3


def test_a_template_without_a_system_role_still_gets_the_prompt(study, edited, tmp_path):
    folder = edited("granite")
    (folder / "chat_template.jinja").write_text(
        "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}"
        "{{ messages[0].content }}"
    )
    first = study("layers", folder, OPEN, "--system", "One")
    shutil.rmtree(tmp_path / "out")
    assert study("layers", folder, OPEN, "--system", "Two")["records"] != first["records"]


def test_deepseek_v2_without_mla_is_deepseek_moe(study, edited, checkpoint, tmp_path):
    folder = edited("deepseek", model_type="deepseek_v2", qk_nope_head_dim=0, qk_rope_head_dim=0)
    first = study("layers", folder, OPEN)
    shutil.rmtree(tmp_path / "out")
    assert study("layers", checkpoint("deepseek"), OPEN)["records"] == first["records"]


def test_keeps_an_earlier_result(study, refusal, checkpoint, tmp_path):
    first = study("layers", checkpoint("granite"), OPEN)
    assert "exists" in refusal("layers", checkpoint("qwen"), OPEN)
    assert json.loads((tmp_path / "out/layers.json").read_text()) == first


@pytest.mark.parametrize(
    "name, rows, flags, message",
    [
        ("groups", OPEN, [], "needs multiple-choice items"),
        ("experts", CHOICE, [], "needs open questions"),
        ("layers", OPEN, ["--device", "abacus"], "--device abacus"),
        ("layers", OPEN, ["--max-tokens", 2000], "the model takes 1024"),
        ("groups", [CHOICE[0] | {"question": "long " * 300}], [], "--max-context"),
    ],
)
def test_refuses_bad_input(refusal, checkpoint, name, rows, flags, message):
    assert message in refusal(name, checkpoint("granite"), rows, *flags)


@pytest.mark.parametrize(
    "family, changes, message",
    [
        ("dense", {}, "is a llama model; the studies take granitemoe"),
        ("deepseek", {"model_type": "deepseek_v2", "qk_rope_head_dim": 64}, "latent attention"),
        ("glm", {}, "fewer families than the server takes"),
        ("llama-moe", {"gate_network": "linear"}, "lacks 3 of its tensors"),
    ],
)
def test_refuses_models_that_it_would_get_wrong(refusal, edited, family, changes, message):
    assert message in refusal("layers", edited(family, **changes), OPEN)


@pytest.mark.parametrize(
    "pattern, message",
    [("config.json", "config.json"), ("*.safetensors", "Cannot load"), ("tokenizer*", "tokenizer")],
)
def test_refuses_an_incomplete_folder(refusal, edited, pattern, message):
    folder = edited("granite")
    for path in folder.glob(pattern):
        path.unlink()
    assert message in refusal("layers", folder, OPEN)
