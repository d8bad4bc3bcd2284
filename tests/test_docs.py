import re
from pathlib import Path

import pytest

from a3d.attacks.attack import CATALOGUE

ROOT = Path(__file__).parents[1]
EXAMPLES = {
    f"{page.stem}-{number}": code
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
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
