"""The object tier in a shared folder."""

import os
from contextlib import suppress

import pytest

from tests.support.buckets import TestObjectTier, host, key_file, pool  # noqa: F401 - tests and fixtures


class Folder:
    shortest_max_age = 2
    time_resolution = 0

    def __init__(self, path):
        self.path = path
        self.url = f"file://{path}"

    def sizes(self):
        sizes = {}
        for folder, _, names in os.walk(self.path):
            for name in names:
                with suppress(FileNotFoundError):
                    sizes[os.path.relpath(f"{folder}/{name}", self.path)] = os.path.getsize(f"{folder}/{name}")
        return sizes

    def read(self, name):
        return (self.path / name).read_bytes()

    def write(self, name, content):
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        (self.path / name).write_bytes(content)

    def delete(self, name):
        (self.path / name).unlink()


@pytest.fixture
def bucket(tmp_path):
    return Folder(tmp_path / "shared folder")
