import re
from pathlib import Path

import pytest

import a3d
from a3d.attacks.attack import CATALOGUE

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
EXAMPLES = {
    f"{page.stem}-{number}": code
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_examples_run(name, capsys, monkeypatch):
    monkeypatch.setattr("a3d.attacks.attack.CATALOGUE", dict(CATALOGUE))
    exec(EXAMPLES[name], {"__name__": "__main__"})
    assert capsys.readouterr().out


def test_the_catalogue_is_complete():
    page = "".join((ROOT / "docs" / name).read_text("utf-8") for name in ("attacks.md", "queries.md"))
    assert [name for name in CATALOGUE if f"| `{name}` |" not in page] == []


def test_the_reference_is_complete():
    page = (ROOT / "docs" / "api.md").read_text("utf-8")
    assert [name for name in a3d.__all__ if f"`{name}" not in page] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        headings = re.findall(r"^#+ (.*)", (page.parent / (file or page.name)).read_text("utf-8"), re.MULTILINE)
        assert anchor in ["", *(re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings)], file
