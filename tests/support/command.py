"""Runs the `eaacd` command in this process."""

import pytest

from eaacd_vllm.cli.main import main


def run(capsys, *arguments):
    """What the command printed, as `.out` and `.err`."""
    capsys.readouterr()
    main([*map(str, arguments)])
    return capsys.readouterr()


def refusal_of(command, capsys):
    """Turns a function that runs a command into one that expects its refusal, and returns it."""

    def refused(*arguments):
        with pytest.raises(SystemExit) as stop:
            command(*arguments)
        assert stop.value.code == 2
        return capsys.readouterr().err

    return refused
