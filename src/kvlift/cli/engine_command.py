"""Finds the engine in the command that `kvlift run` is given, and makes sure that added flags will reach it.

A program that is handed the engine's command as words, such as `env`, `numactl` or `uv run`, passes them all on.
A shell does so only where its script says "$@".
"""

import re
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from kvlift.config import Engine, read_small_file
from kvlift.errors import UsageError

EXAMPLE = "kvlift run --host-size 8GB -- vllm serve MODEL"

_MODULE_PATTERNS: dict[Engine, str] = {
    "vllm": r"vllm\.(entrypoints|benchmarks)\.[\w.]+|dynamo\.vllm(\.main)?",
    "sglang": r"sglang\.launch_server|dynamo\.sglang(\.main)?",
}
# Without one of these after it, an engine's name is that of a folder, a package or a conda environment.
_SUBCOMMANDS: dict[Engine, tuple[str, ...]] = {
    "vllm": ("serve", "run-batch", "bench", "launch", "snapshot"),
    "sglang": ("serve",),
}
_SHELLS = ("sh", "bash", "dash", "ash", "ksh", "zsh", "fish", "csh", "tcsh")
_ENGINE_IN_SCRIPT = re.compile(r"""\b(vllm|sglang)["']?\s+(serve|run-batch|bench)\b|-m\s*(vllm|sglang|dynamo)\.""")
_SHELL_COMMAND_END = re.compile(r"[\n;|]|(?<!>)&")
# "$@" as a command's last argument, before any redirection.
_PASSES_ARGUMENTS = re.compile(r'"\$(@|\{@\})"\s*(\d?[<>#].*)?$')
# In a function or after `set --`, "$@" is not the script's arguments. And kvlift can't join flags that it isn't given.
_HIDES_ARGUMENTS = re.compile(r"\(\)|\bfunction\b|\bset\s.*--\s|--kv[-_][to]|--config\s|--(enable-hi|hicache|unified)")


class EngineCommand(NamedTuple):
    engine: Engine
    launcher: list[str]
    """The words up to the engine's program or module, with any wrappers in front of it."""
    arguments: list[str]
    """The words that the engine's own parser reads."""


class _ShellScript(NamedTuple):
    name: str
    text: str


def find_engine(command: Sequence[str]) -> EngineCommand:
    """Raises UsageError if the command starts no engine, or if flags at its end might not reach the engine."""
    for position in range(len(command)):
        engine = _engine_at(command, position)
        if not engine:
            continue
        launcher = list(command[: position + 1])
        for script in _find_scripts(launcher):
            if not _passes_arguments_on(script, is_last_word=script.name == launcher[-1]):
                raise _unreachable_error(script)
        return EngineCommand(engine, launcher, list(command[position + 1 :]))
    for script in _find_scripts(command):
        if _ENGINE_IN_SCRIPT.search(script.text):
            raise _unreachable_error(script)
    raise UsageError(f"give vLLM's command, or SGLang's, after --, as in: {EXAMPLE}")


def _engine_at(command: Sequence[str], position: int) -> Engine | None:
    """The engine whose program or module the word at this position is, if any."""
    word = command[position]
    arguments = command[position + 1 :]
    program = Path(word).name
    for engine, module_pattern in _MODULE_PATTERNS.items():
        if re.fullmatch(module_pattern, word):
            return engine
        if program == engine and arguments and arguments[0] in _SUBCOMMANDS[engine]:
            return engine
    # A user's script, such as vllm.sh, counts as the engine's program if it starts the engine.
    if program.partition(".")[0] == "vllm":
        for script in _find_scripts(command[: position + 1]):
            if script.name == word and _ENGINE_IN_SCRIPT.search(script.text):
                return "vllm"
    return None


def _passes_arguments_on(script: _ShellScript, is_last_word: bool) -> bool:
    """Whether the arguments of a script in the launcher are sure to reach the engine."""
    lines = script.text.replace("\\\n", " ").splitlines()
    code = "\n".join(line for line in lines if not line.lstrip().startswith("#"))
    commands = _SHELL_COMMAND_END.split(code)
    engine_commands = [command for command in commands if _ENGINE_IN_SCRIPT.search(command)]
    if engine_commands:
        if _HIDES_ARGUMENTS.search(code):
            return False
        return all(_PASSES_ARGUMENTS.search(command) for command in engine_commands)
    # The launcher's last word is the engine's own program, which may be a script too.
    return is_last_word or any(_PASSES_ARGUMENTS.search(command) for command in commands)


def _find_scripts(words: Sequence[str]) -> Iterator[_ShellScript]:
    """The shell scripts among `words`: a shell's `-c` text, the file given to a shell, and programs that are one."""
    remaining = iter(words)
    for word in remaining:
        is_shell = Path(word).name in _SHELLS
        script = _script_given_to_shell(word, remaining) if is_shell else _program_as_script(word)
        if script:
            yield script


def _script_given_to_shell(shell: str, arguments: Iterator[str]) -> _ShellScript | None:
    """Consume a shell's options and its script from `arguments`. None if they end before the script."""
    is_inline = False
    previous = shell
    for word in arguments:
        # After -o or -O comes the name of a shell option, as in `-euo pipefail`.
        is_option = word.startswith(("-", "+")) or re.fullmatch(r"[-+]\w*[oO]", previous)
        if not is_option:
            if is_inline:
                return _ShellScript(f"{shell} -c", word)
            return _ShellScript(word, _read_script(word))
        if re.fullmatch(r"-\w*c\w*", word):
            is_inline = True
        previous = word
    return None


def _program_as_script(word: str) -> _ShellScript | None:
    """None unless the word names a program that is a shell script."""
    path = shutil.which(word)
    if not path:
        return None
    text = _read_script(path)
    if not _is_shell_script(text):
        return None
    return _ShellScript(word, text)


def _is_shell_script(text: str) -> bool:
    """The kernel goes by the `#!` line, and a text file without one is given to `sh`."""
    if not text.startswith("#!"):
        return bool(text) and "\0" not in text
    interpreter_line, _, _ = text.removeprefix("#!").partition("\n")
    return any(Path(word).name in _SHELLS for word in interpreter_line.split())


def _read_script(path: str) -> str:
    """Empty for a file that can't be read, or is too large to be a launch script."""
    try:
        return read_small_file(Path(path)).decode(errors="replace")
    except (OSError, ValueError):
        return ""


def _unreachable_error(script: _ShellScript) -> UsageError:
    return UsageError(
        f"can't be sure that kvlift's flags reach the engine through {script.name!r}: "
        f"move `kvlift run` into the script, right in front of the engine, as in: {EXAMPLE}"
    )
