"""Rules for the source that neither ruff nor import-linter can check."""

import ast
from collections import Counter

from tests.support import ROOT


def test_no_class_name_is_used_twice():
    names = Counter(
        node.name.lstrip("_")
        for path in (ROOT / "src").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ClassDef)
    )
    assert names["OffloadWorker"] == 1
    assert [name for name, count in names.items() if count > 1] == []
