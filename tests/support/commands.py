"""The commands that look at stores, run in this process, which is many times quicker than in another."""

import json

from typer.testing import CliRunner

from kvlift.cli import app


def kvlift(*arguments):
    return CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False).stdout


def report(*arguments):
    return json.loads(kvlift(*arguments, "--json"))


def reading(*arguments):
    (store,) = report("top", *arguments)["stores"]
    return store


def namespaces(*arguments):
    return report("stats", "--namespaces", *arguments)["namespaces"]
