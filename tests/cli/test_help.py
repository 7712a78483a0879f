import argparse
import shlex

import pytest

from fastattn import cli

PARSER = cli._parser()
(COMMANDS,) = (a.choices for a in PARSER._actions if isinstance(a, argparse._SubParsersAction))


@pytest.mark.parametrize("name", COMMANDS)
def test_every_option_has_help_and_every_command_examples_that_parse(name):
    command = COMMANDS[name]
    assert [action.dest for action in command._actions if not action.help] == []
    examples = command.format_help().partition("\nexamples:\n")[2].splitlines()
    assert examples
    for example in examples:
        assert PARSER.parse_args(shlex.split(example)[1:]).run is command.get_default("run")
