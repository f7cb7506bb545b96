import json
import logging
from pkgutil import resolve_name
from unittest import mock

import pytest
import yaml

from eaacd_vllm.declarations import BUILT_IN
from eaacd_vllm.errors import UserError
from eaacd_vllm.methods.base import Method
from eaacd_vllm.observers.grounding.checker.file import CheckerFile
from eaacd_vllm.options import METHOD_NAMES, Options, StartupOptions, parse_server_options
from tests.support.reference import DEFAULTS, PLAUSIBILITY


def test_defaults_are_the_documented_ones():
    assert Options().model_dump().items() >= (DEFAULTS | {"eaacd_flatten": "auto"}).items()
    assert {name: Options(decoding=name).cutoff for name in PLAUSIBILITY} == PLAUSIBILITY
    assert Options().cutoff == 0


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("decodng", "decoding"),
        ("decodnig", "decoding"),
        ("DECODING", "decoding"),
        ("plausability", "plausibility"),
        ("end_lamda", "end_lambda"),
        ("end-lambda", "end_lambda"),
        ("score_form", "score_from"),
        ("eacd_beta", "eaacd_beta"),
    ],
)
def test_a_misspelt_key_is_refused(typed, meant):
    with pytest.raises(UserError, match=f"did you mean {meant}\\?"):
        parse_server_options("eaacd").for_request({typed: 1})


def test_other_plugins_keys_pass():
    theirs = ["encoding", "decoder", "end", "end_token", "score_format", "session_id", "cdn_url"]
    theirs += ["temperature", "groups", "lambda"]
    server = parse_server_options("eaacd")
    assert server.for_request(dict.fromkeys(theirs, 1)) == server.defaults


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"a":' * 100_000 + "1" + "}" * 100_000, "nested too deeply"),
        ('{"max_groups": ' + "9" * 5000 + "}", "5000 digits"),
    ],
    ids=["deep", "long number"],
)
def test_an_unreadable_config_is_named(tmp_path, text, cause):
    (path := tmp_path / "decoding.json").write_text(text)
    for config, name in ((path, "decoding.json"), (text, "the text")):
        with pytest.raises(UserError, match=f"{name}: .*{cause}"):
            parse_server_options("eaacd", config)


def test_every_method_has_a_name_and_a_class():
    assert set(METHOD_NAMES) == {declared.name for declared in BUILT_IN}
    assert all(issubclass(resolve_name(d.implementation), Method) for d in BUILT_IN)


def test_every_option_is_in_the_manual(pytestconfig):
    manual = (pytestconfig.rootpath / "docs/reference/api.md").read_text()
    keys = [*Options.model_fields, *StartupOptions.model_fields]
    assert [key for key in keys if f"| `{key}` |" not in manual] == []


def test_a_request_overrides_the_servers_defaults():
    server = parse_server_options("dola, eaacd", '{"eaacd_beta": 2, "plausibility": 0.2}')
    assert server.methods == ("dola", "eaacd", "plain", "temper")
    assert server.for_request(None).decoding == "dola"
    options = server.for_request({"decoding": "eaacd", "eaacd_groups": "4", "theirs": 1})
    assert (options.eaacd_beta, options.eaacd_groups, options.cutoff) == (2, 4, 0.2)


@pytest.mark.parametrize("decoding", ["eaacd", "plain"])
def test_plain_ignores_the_servers_cut_off(decoding):
    server = parse_server_options(decoding, {"plausibility": 0.2})
    assert server.for_request({"decoding": "plain"}).cutoff == 0
    assert server.for_request({"decoding": "plain", "plausibility": 0.3}).cutoff == 0.3


@pytest.mark.parametrize("word", ["on", "off"])
def test_a_switch_survives_yaml(word):
    config = json.dumps(yaml.safe_load(f"eaacd_skip: {word}"))  # as vLLM's --config passes it on
    assert parse_server_options("eaacd", config).defaults.eaacd_skip == word


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_config_file(tmp_path, encoding):
    path = tmp_path / "decoding.json"
    path.write_text(json.dumps({"version": 1, "decoding": "plain", "max_groups": 2}), encoding)
    server = parse_server_options("eaacd", path)
    assert (server.defaults.decoding, server.defaults.eaacd_groups) == ("plain", 2)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Of a configuration file. The working directory is its parent."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "etc").mkdir()
    return tmp_path / "etc"


def startup_of(folder, decoding="plain", **config):
    (folder / "decoding.json").write_text(json.dumps(config))
    return parse_server_options(decoding, folder / "decoding.json").startup


@pytest.mark.parametrize(
    "key", ["risk_model", "grounding_checker", "grounding_model", "cd_amateur"]
)
def test_a_relative_path_is_found_beside_the_config_file(folder, key):
    decoding = "cd" if key == "cd_amateur" else "plain"
    assert getattr(startup_of(folder, decoding, **{key: "fitted"}), key) == "fitted"
    (folder / "fitted").touch()
    assert getattr(startup_of(folder, decoding, **{key: "fitted"}), key) == str(folder / "fitted")


def test_a_path_from_the_working_directory_keeps_its_meaning(folder, caplog):
    for each in (folder, folder.parent):
        (each / "risk.json").touch()
    logger = logging.getLogger("vllm.eaacd_vllm.observers.fitted")
    with mock.patch.object(logger, "handlers", [caplog.handler]):  # vLLM's do not propagate
        assert startup_of(folder, risk_model="risk.json").risk_model == "risk.json"
    assert f"means {folder.parent / 'risk.json'}, and not {folder / 'risk.json'}" in caplog.text


def test_a_text_is_never_taken_for_a_path(folder):
    (folder / "warn").touch()
    assert startup_of(folder, self_check="warn").self_check == "warn"


def test_a_checkers_model_is_found_beside_its_file(folder):
    shipped = CheckerFile.load(None)
    copy = shipped.model_copy(update={"model": "weights"})
    (folder / "checker.json").write_text(copy.model_dump_json())
    (folder / "weights").mkdir()
    assert CheckerFile.load(folder / "checker.json").model == str(folder / "weights")


@pytest.mark.parametrize(
    ("decoding", "config", "message"),
    [
        ("eacd", None, "--decoding takes any of plain"),
        ("", None, "--decoding takes any of plain"),
        ("eaacd", "{oops", "must be a JSON object or the path"),
        ("eaacd", "missing.json", "No such file"),
        ("eaacd", "[1]", "must be a JSON object"),
        ("eaacd", {"version": 2}, "has version 2"),
        ("eaacd", {"beta": 2}, "Unknown option 'beta'"),
        ("eaacd", {"eaacd_beta": True}, "eaacd_beta must be a number"),
        ("eaacd", {"eaacd_groups": 5, "max_groups": 4}, "max_groups \\(4\\)"),
        ("eaacd", {"max_groups": 1}, "max_groups must be"),
        ("eaacd", {"decoding": "dola"}, "--decoding lists what is offered"),
        ("cd", None, "cd_amateur"),
        ("eaacd", {"cd_amateur": "small"}, "cd_amateur"),
    ],
)
def test_bad_flags(decoding, config, message):
    with pytest.raises(UserError, match=message):
        parse_server_options(decoding, config)
