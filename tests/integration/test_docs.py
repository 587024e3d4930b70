"""The API page runs, and names all that is public."""

import re
from dataclasses import fields

import kvlift
from kvlift.stats import Stats
from tests.support import ROOT

PAGE = (ROOT / "docs/api.md").read_text()


def test_the_example_restores_what_it_saved():
    (example,) = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    exec(example, names := {})
    assert names["loaded"].by_tier == {"host": 192}


def test_every_public_name_is_documented():
    members = [name for name in vars(kvlift.Cache) if not name.startswith("_")]
    for name in [*kvlift.__all__, *members, *(field.name for field in fields(Stats))]:
        assert re.search(rf"`(kvlift\.)?{name}\b", PAGE), name
