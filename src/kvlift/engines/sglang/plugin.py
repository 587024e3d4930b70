"""kvlift's entry point in `sglang.srt.plugins`. SGLang runs it in each process, whether or not kvlift is attached."""

from kvlift.engines.sglang import patches
from kvlift.engines.sglang.process import this_process
from kvlift.errors import ConfigError


def register() -> None:
    """SGLang calls this before it has parsed its arguments."""
    try:
        patches.install()
    except ConfigError as error:
        # SGLang would log the error and go on, even in an engine that doesn't use kvlift. It is raised if one does.
        this_process.plugin_error = error
