import json
import re
import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path

import pytest
from PIL import Image

import umbel
from tests.support.data import require
from tests.support.errors import raises
from tests.support.runs import CLIENT_DP, rows, simulate
from tests.support.tasks import Blobs

HOSTILE = '=<img src=x onerror="document.title=1">$\\oops$ 東京'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts, self.rows = [], [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        if tag == "tr":
            self.rows.append([])
        if tag in ("td", "th"):
            self.rows[-1].append("")

    def handle_data(self, text):
        self.texts.append(text)
        if self.lasttag in ("td", "th", "span") and text.strip():
            self.rows[-1][-1] += text


def page(path):
    return Page(Path(path).read_text())


@pytest.fixture
def hostile(monkeypatch):
    """A run with every section, whose folder and first site have a name that would be markup and a formula."""
    honest = Blobs.load

    def load(self, split):
        data = honest(self, split)
        return umbel.Data(data.examples, sites=[site.replace("clinic 0", HOSTILE) for site in data.sites])

    monkeypatch.setattr(Blobs, "load", load)
    monkeypatch.setattr(Blobs, "overlays", lambda *_: {HOSTILE: Image.new("RGB", (90, 30), "red")})
    changes = {"clients.partition": "natural", "clients.holdout": 0.3, "task.nan_groups": [1], "adapt.alone_epochs": 1}
    folder = simulate(changes, out=HOSTILE).folder
    umbel.adapt(folder, overrides={"adapt.methods": ["fine-tune"]})
    return folder


def test_a_report_has_every_section_and_names_stay_text(hostile):
    found = page(hostile / "report.html")
    assert {"round", "time (s)", "traffic both ways (MB)", "test accuracy", "accuracy alone", HOSTILE} <= set(
        found.texts
    )
    assert [row[:3] for row in found.rows if len(row) == 5][1:] == [
        ["clinic 1", "0", "3"],
        ["clinic 2", "3", "0"],
        [HOSTILE, "3", "0"],
    ]
    links = [
        value for _, attributes in found.tags for key, value in attributes.items() if key.endswith(("src", "href"))
    ]
    assert {link[:5] for link in links} == {"data:"}
    for name in ("adaptation.csv", "participation.csv"):
        assert f"'{HOSTILE}" in {row["site"] for row in rows(hostile / name)}


def test_under_client_privacy_the_report_gives_the_guarantee_and_no_site():
    text = " ".join(page(simulate(CLIENT_DP).folder / "report.html").texts)
    assert ("Client-level differential privacy: epsilon" in text, "site-0" in text, "traffic both" in text) == (
        True,
        False,
        False,
    )


def test_a_comparison_pools_seeds_and_shows_only_what_differs():
    results = [simulate(changes, out=f"run{n}") for n, changes in enumerate([{}, {"seed": 1}, {"train.lr": 0.3}])]
    found = page(umbel.report(*(result.folder for result in results)))
    first, second, third = (result.metrics[-1]["test_loss"] for result in results)
    assert found.rows[1][:3] == ["run0", "2", f"{(first + second) / 2:.4g} ± {abs(first - second) / 2**0.5:.2g}"]
    assert found.rows[2][:3] == ["run2", "1", f"{third:.4g}"]
    assert [row for row in found.rows if len(row) == 3] == [["Key", "run0", "run2"], ["train.lr", "0.1", "0.3"]]


def test_a_report_never_overwrites_another_kind_of_file():
    folder = simulate().folder
    with raises("not-a-page-name", "metrics.jsonl"):
        umbel.report(folder, out=folder / "metrics.jsonl")


MEASURE = """<script>onload = () => { document.title = JSON.stringify({
  charts: [...document.querySelectorAll("svg")].filter(each => each.getBoundingClientRect().height > 50).length,
  pictures: [...document.images].map(each => each.naturalWidth),
  overflows: document.documentElement.scrollWidth > innerWidth,
  fetched: performance.getEntriesByType("resource").length,
}) }</script>"""


@pytest.mark.slow
def test_chromium_draws_the_pages_offline(hostile, tmp_path):
    require(shutil.which("chromium"), "install chromium")
    comparison = umbel.report(hostile, simulate({"train.lr": 0.3}).folder)
    for path, charts, pictures in ((hostile / "report.html", 6, [90]), (comparison, 4, [])):
        # Without its policy, so that the measuring script runs, and so would anything that got in.
        Path("page.html").write_text(re.sub("<meta http-equiv[^>]*>", "", path.read_text()) + MEASURE)
        options = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking", "--dump-dom"]
        command = ["chromium", *options, f"--user-data-dir={tmp_path}/profile", (tmp_path / "page.html").as_uri()]
        dom = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
        seen = json.loads(re.search("<title>(.*?)</title>", dom)[1])
        assert seen == {"charts": charts, "pictures": pictures, "overflows": False, "fetched": 0}
