"""The manual has each command and flag, and no command line in it has another."""

import re
import shlex

from tests.support.commands_page import COMMANDS, PAGE, page

ROOT = PAGE.parents[1]


def test_the_page_is_what_the_commands_say():
    assert PAGE.read_text() == page(), "run `make docs`"


def test_every_flag_and_argument_is_explained():
    unexplained = [
        (name, param.name) for name, command in COMMANDS.items() for param in command.params if not param.help
    ]
    assert not unexplained


def test_the_manuals_command_lines_have_only_flags_that_exist():
    text = "".join(page.read_text() for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"))).replace("\\\n", " ")
    lines = re.findall(r"^kvlift (.*)", "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL)), re.MULTILINE)
    assert len(lines) > 10
    for line in lines:
        name, *words = shlex.split(re.split(r" -- | \| ", line)[0], comments=True)
        known = {flag for param in COMMANDS[name].params for flag in (*param.opts, *param.secondary_opts)}
        assert {word.partition("=")[0] for word in words if word.startswith("--")} <= known | {"--help"}, line
