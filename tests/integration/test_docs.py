"""The API page runs and names all that is public, and the manual's links and paths lead somewhere."""

import re
from dataclasses import fields

import pytest

import kvlift
from kvlift.metrics import METRICS
from kvlift.stats import Stats
from tests.support import ROOT

PAGE = (ROOT / "docs/api.md").read_text()
ALL_PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "tests/faults.md"])


def test_the_example_restores_what_it_saved():
    (example,) = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    exec(example, names := {})
    assert names["loaded"].by_tier == {"host": 192}


def test_every_public_name_is_documented():
    members = [name for name in vars(kvlift.Cache) if not name.startswith("_")]
    # The page refers to the table of metrics for the other fields.
    stats_fields = [field.name for field in fields(Stats) if field.name not in METRICS]
    for name in [*kvlift.__all__, *members, *stats_fields]:
        assert re.search(rf"`(kvlift\.)?{name}\b", PAGE), name


def anchors(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", ALL_PAGES, ids=lambda page: page.name)
def test_links_and_paths_exist(page):
    text = page.read_text()
    for link in re.findall(r"\]\((?!https://)([^)]+)\)", text):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        if anchor:
            assert anchor in anchors(target), link
    for path in re.findall(r"`((?:tests|benchmarks|deploy|src)/[\w./]+)`", text):
        assert (ROOT / path).exists(), path


def test_the_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text()
    for page in ROOT.glob("docs/*.md"):
        assert f"(docs/{page.name})" in readme, page.name
