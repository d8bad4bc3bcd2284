"""What people are shown: pages in a real browser, notebooks, and exports."""

import csv
import html
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from PIL import Image

import a3d

NAMES = ["=1+1", "<img src=x onerror=alert(1)>", "50%_of_$x & {y}", "w" * 90]
MEASURE = """<body><script>
onload = () => document.body.replaceChildren(JSON.stringify([...document.querySelectorAll("iframe")].map(frame => {
  const page = frame.contentDocument;
  page.querySelectorAll("details").forEach(part => part.open = true);
  return {
    name: frame.title,
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    headline: page.querySelector("h1").getBoundingClientRect().bottom,
    broken: [...page.images].filter(image => !image.naturalWidth).length,
    flat: [...page.querySelectorAll(".a3d > svg")].filter(chart => chart.getBoundingClientRect().height < 50).length,
    fetched: frame.contentWindow.performance.getEntriesByType("resource").length,
    text: page.body.innerText,
  };
})));
</script>"""


@pytest.fixture
def oddly_named(model, data):
    """A run on files and classes whose names mean something in HTML, a spreadsheet or LaTeX."""
    rows = [["path", "label"]]
    for at in (data[1] < 4).nonzero()[:12, 0].tolist():
        rows.append([f"@<b>{at}.png", NAMES[data[1][at]]])
        Image.fromarray((255 * data[0][at, 0]).round().byte().numpy()).save(rows[-1][0])
    with Path("list.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    options = {"classes": NAMES, "require": "clean[*]>=0.1", "checks": "adversarial,corruption/fog"}
    return a3d.evaluate(model, "list.csv", eps=0.2, out="named", **options)


def test_names_stay_text(oddly_named):
    rows = list(csv.DictReader(Path("named/images.csv").read_text("utf-8-sig").splitlines()))
    assert {row["class"] for row in rows} == {f"'{NAMES[0]}", *NAMES[1:]} and rows[0]["file"].startswith("'@<b>")
    assert [float(row["adversarial"]) for row in rows] == oddly_named.robust.tolist()
    assert a3d.load("named").table() == oddly_named.table()
    latex = Path("named/tables/classes.tex").read_text()
    assert r"50\%\_of\_\$x \& \{y\}" in latex and r"\textless{}img" in latex
    for page in (Path("named/report.html").read_text(), oddly_named._repr_html_()):
        assert "&lt;img src=x" in page and "<img src=x" not in page and 'alt="Perturbation"' in page
    assert "<html" not in oddly_named._repr_html_()


def test_every_kind_of_report_in_a_browser_wide_and_narrow(oddly_named):
    if not (browser := next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)):
        pytest.skip("there is no Chromium on the PATH")
    few, tiny = {"eps": 0.1, "n": 8}, {"epochs": 1, "channels": 2, "layers": 1}
    results = [
        a3d.evaluate("sample", "sample", checks="all", attack="fab:steps=3", eps=0.1, n=2, out="all"),
        a3d.evaluate("sample", "list.csv", classes=NAMES, eps=0.1, attack="square", budget=20, out="queries"),
        a3d.compare("queries", "named", out="both"),
        a3d.sweep_tiles("sample", "sample", tiles=[2, 4], out="sweep", **few),
        a3d.search_attack("sample", "sample", trials=2, steps=2, out="attack", **few),
        a3d.circuit(
            "sample",
            eps=0.1,
            n=16,
            rounds=1,
            attack={"trials": 2, "operations": "pgd"},
            judge="cw:steps=2,searches=1",
            out="loop",
            **tiny,
        ),
        a3d.experiment("sample", baselines="small-cnn", train=tiny, test_n=4, attacks="fgsm", out="grid", **few),
    ]
    assert all(result._repr_html_().strip().startswith(("<pre>", "<style>")) for result in results)
    pages = [*Path().rglob("report.html"), Path("both/compare.html")]
    frames = (
        f'<iframe title="{page}" width="{width}" height="800" srcdoc="{html.escape(page.read_text())}"></iframe>'
        for page in pages
        for width in (1280, 360)
    )
    Path("frames.html").write_text('<meta charset="utf-8">' + MEASURE + "".join(frames))
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += " disable-sync dump-dom user-data-dir=profile" + " no-sandbox" * (getattr(os, "geteuid", lambda: 1)() == 0)
    command = [browser, *(f"--{flag}" for flag in flags.split()), "--host-resolver-rules=MAP * ~NOTFOUND"]
    shown = subprocess.run(
        [*command, Path("frames.html").absolute().as_uri()], capture_output=True, text=True, timeout=120
    )
    seen = json.loads(html.unescape(re.search("<body>(.*)</body>", shown.stdout, re.DOTALL)[1]))
    kinds = {re.match(r"a3d ([\w-]+)", page["text"])[1] for page in seen}
    assert len(seen) == 2 * len(pages) and len(kinds) == 9
    for page in seen:
        faults = {name: page[name] for name in ("overflow", "broken", "flat", "fetched") if page[name]}
        assert not faults and page["headline"] < 400, page["name"]
        assert NAMES[1] in page["text"] or not page["name"].startswith("named")
