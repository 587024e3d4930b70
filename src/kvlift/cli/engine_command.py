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

_MODULES: dict[Engine, str] = {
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


def find_engine(command: Sequence[str]) -> EngineCommand:
    """Raises UsageError if the command starts no engine, or if flags at its end might not reach the engine."""
    for position in range(len(command)):
        if engine := _engine_at(command, position):
            launcher = [*command[: position + 1]]
            _check_scripts(launcher)
            return EngineCommand(engine, launcher, [*command[position + 1 :]])
    for script in _scripts(command):
        if _ENGINE_IN_SCRIPT.search(script.text):
            raise _unreachable(script.name)
    raise UsageError(f"give vLLM's command, or SGLang's, after --, as in: {EXAMPLE}")


def _engine_at(command: Sequence[str], position: int) -> Engine | None:
    word, *following = command[position : position + 2]
    name = Path(word).name
    for engine, module in _MODULES.items():
        if re.fullmatch(module, word):
            return engine
        if name == engine and following and following[0] in _SUBCOMMANDS[engine]:
            return engine
    # A script of the user's own, such as vllm.sh, whose text _check_scripts then judges.
    if name.partition(".")[0] == "vllm":
        scripts = _scripts(command[: position + 1])
        if any(script.name == word and _ENGINE_IN_SCRIPT.search(script.text) for script in scripts):
            return "vllm"
    return None


class _Script(NamedTuple):
    name: str
    text: str


def _check_scripts(launcher: Sequence[str]) -> None:
    for script in _scripts(launcher):
        lines = script.text.replace("\\\n", " ").splitlines()
        code = "\n".join(line for line in lines if not line.lstrip().startswith("#"))
        commands = re.split(r"[\n;|]|(?<!>)&", code)
        if starts := [command for command in commands if _ENGINE_IN_SCRIPT.search(command)]:
            reaches = all(map(_PASSES_ARGUMENTS.search, starts)) and not _HIDES_ARGUMENTS.search(code)
        else:
            # The engine's own program may be a script too.
            reaches = script.name == launcher[-1] or any(map(_PASSES_ARGUMENTS.search, commands))
        if not reaches:
            raise _unreachable(script.name)


def _scripts(words: Sequence[str]) -> Iterator[_Script]:
    """The shell scripts among `words`: a shell's `-c` text, the file given to a shell, and programs that are one."""
    shell, is_inline, previous = None, False, ""
    for word in words:
        # After -o or -O comes the name of a shell option, as in `-euo pipefail`.
        if shell and (word.startswith(("-", "+")) or re.fullmatch(r"[-+]\w*[oO]", previous)):
            is_inline |= bool(re.fullmatch(r"-\w*c\w*", word))
        elif shell:
            yield _Script(f"{shell} -c", word) if is_inline else _Script(word, _text_of(word))
            shell, is_inline = None, False
        elif Path(word).name in _SHELLS:
            shell = word
        elif (program := shutil.which(word)) and _is_shell_script(text := _text_of(program)):
            yield _Script(word, text)
        previous = word


def _is_shell_script(text: str) -> bool:
    """The kernel goes by the first line, and a text file without one is given to `sh`."""
    if not text.startswith("#!"):
        return bool(text) and "\0" not in text
    return any(Path(word).name in _SHELLS for word in text[2:].partition("\n")[0].split())


def _text_of(path: str) -> str:
    """Empty for a file that can't be read, or is too large to be a launch script."""
    try:
        return read_small_file(Path(path)).decode(errors="replace")
    except (OSError, ValueError):
        return ""


def _unreachable(name: str) -> UsageError:
    return UsageError(
        f"can't be sure that kvlift's flags reach the engine through {name!r}: "
        f"move `kvlift run` into the script, right in front of the engine, as in: {EXAMPLE}"
    )
