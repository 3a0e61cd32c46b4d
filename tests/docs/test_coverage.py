"""The manual documents every public name and flag. MkDocs checks the links within docs/."""

import re

import pyrojlcm as pj
from tests.docs.pages import ROOT


def read_text(name):
    return (ROOT / name).read_text(encoding="utf-8")


def test_api_page_lists_every_public_name():
    assert set(pj.__all__) <= set(re.findall(r"^::: pyrojlcm\.(\w+)$", read_text("docs/api.md"), re.MULTILINE))


def test_troubleshooting_lists_exactly_the_raised_flags():
    source = "".join(map(read_text, (ROOT / "pyrojlcm").rglob("*.py")))
    raised_kinds = re.findall(r'(?:Flag\(\s*|"kind": )"([^"]+)"(?: if [^"]+ else "([^"]+)")?', source)
    flag_tables = read_text("docs/troubleshooting.md").split("\n## ")[1]
    documented_kinds = re.findall(r"^\| `([^`]+)` \|", flag_tables, re.MULTILINE)
    assert set(documented_kinds) == {kind for kinds in raised_kinds for kind in kinds if kind}


def test_readme_links_resolve():
    links = re.findall(r"\]\((?!https?:)([^)#]+)(?:#([^)]+))?\)", read_text("README.md"))
    assert links
    for path, anchor in links:
        assert (ROOT / path).exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.+)", read_text(path), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings], anchor
