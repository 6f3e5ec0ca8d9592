"""The report, the model card and the terminal's summary of a study of a table."""

import base64
import re
from pathlib import Path

import numpy as np
import pytest

import umbel
from tests.reports.test_report import HOSTILE, page
from tests.support.provisioned import CHOSEN, IN_THE_CLEAR, patients, provision
from tests.support.provisioned import study as real_study
from tests.support.regression import exact_study, fit_of, random_table
from tests.support.runs import rows
from umbel.cli.performance import show_fit
from umbel.common.failures import Failure
from umbel.reports.for_sites import cohort_for_sites
from umbel.statistics.cohort.models import Cohort


def downloads(found):
    links = [attributes for tag, attributes in found.tags if tag == "a"]
    return {each["download"]: base64.b64decode(each["href"].partition("base64,")[2]) for each in links}


def test_a_regression_leads_with_its_results_which_download_as_the_folder_has_them(command):
    frame = random_table(1).replace({"stage": {"III": HOSTILE}})
    frame.loc[::9, "age"] = np.nan
    exact_study(frame, {})
    Path("study.toml").write_text(
        '[task]\nname = "tabular"\npath = "study.csv"\ntarget = "died"\nsite_column = "site"\nsubgroups = ["stage"]\n'
        'features = ["age", "smoker", "stage"]\n[simulation]\nengine = "local"'
    )
    _, out, _ = command("simulate", "study.toml", "--out", "run")
    html = Path("run/report.html").read_text()
    assert re.findall("<h2>(.*?)</h2>", html)[:4] == [
        "Baseline characteristics, by died",
        "Odds ratios",
        "How well the model predicts",
        "Subgroups",
    ]
    assert html.index("Odds ratios") < html.index("How the run went") < html.index(" kB<")
    assert f"{frame.died.sum()} ({frame.died.mean():.1%})" in html
    found = page("run/report.html")
    assert not {"script", "img"} & {tag for tag, _ in found.tags}
    files = downloads(found)
    stored = {name: Path("run", name).read_bytes() for name in files if Path("run", name).exists()}
    assert stored.items() <= files.items()
    assert {"baseline.csv", "ratios.csv", "forest.svg", "roc.svg", "calibration.svg", "coefficients.csv"} <= {*stored}

    smoker = next(each for each in fit_of("run").estimates.terms if each.column == "smoker")
    ratio = f"{smoker.ratio:.2f} ({smoker.lower:.2f} to {smoker.upper:.2f})"
    model = umbel.export("run")
    card = (model / "model_card.md").read_text()
    assert all(ratio in text for text in (out, card, "".join(found.texts), (model / "forest.svg").read_text()))
    assert (model / "baseline.csv").read_bytes() == files["baseline.csv"]
    assert ("Newton" in card, "threshold is 0.5" in card) == (True, True)
    assert not re.search(r"fedavg|train\.lr|optimizer|<img", card)
    assert len(re.findall(r"^  (site )?(test )?specificity", out, re.MULTILINE)) == 1


def test_an_adapted_model_has_its_own_coefficients_and_no_ratios():
    run = umbel.simulate(exact_study(random_table(1), {"task.test_share": 0.3, "clients.holdout": 0.2}))
    umbel.adapt(run, overrides={"adapt.methods": ["fine-tune"], "adapt.alone_epochs": 1})
    model = umbel.export(run, site="a")
    card = (model / "model_card.md").read_text()
    assert ("## No ratios" in card, "Odds ratio" in card, (model / "forest.svg").exists()) == (True, False, False)
    assert f"{abs(float(rows(model / 'coefficients.csv')[0]['coefficient'])):.6g}" in card


def test_gradient_descent_says_why_it_has_no_ratios(caplog):
    run = umbel.simulate(exact_study(random_table(1), {"task.test_share": 0.3, "train.lr": 0.1, "rounds": 1}))
    model = umbel.export(run)
    assert "no-ratios" in {getattr(record, "code", "") for record in caplog.records}
    for path in (run.folder / "report.html", model / "model_card.md"):
        assert "since gradient descent has trained it" in path.read_text()
    assert not [*run.folder.glob("forest.svg"), *model.glob("forest.svg")]


@pytest.mark.slow
def test_the_report_names_a_site_that_declined_and_no_other_site_is_told(capsys):
    rare = patients(seed=3).assign(sex=lambda frame: np.where(frame.index < 1, "female", "male"))
    frames = {"north": patients(seed=1), "south": patients(seed=2), "west": patients(seed=4), "east": rare[:12]}
    sites = provision(frames, changes=CHOSEN | IN_THE_CLEAR)
    experiment = {"task": real_study()["task"], "clients": {"count": 4}}
    run = sites.submit(experiment)
    assert list(fit_of(run.path).declined) == ["east"]
    show_fit(run)
    assert all("east declined" in text for text in ((run.path / "report.html").read_text(), capsys.readouterr().out))
    card = sites.card("north")
    assert ("Odds ratio" in card, "1 site(s) declined" in card, "## Cohort" in card) == (True, True, True)
    (kept,) = Path("federation/sites/north/state/models").iterdir()
    assert fit_of(kept).estimates.terms == fit_of(run.path).estimates.terms
    for text in (card, (kept / "model.safetensors").read_bytes().decode("latin-1")):
        assert not re.search(rf"\b(east|south|west)\b|{re.escape(Failure.TOO_FEW_PATIENTS.value)}|Baseline", text)


@pytest.mark.parametrize(("sites", "events", "told"), [("abc", 20, 2), ("abc", 4, 0), ("ab", 20, None)])
def test_a_site_is_told_no_small_count_and_no_total_of_two(sites, events, told):
    cohort = Cohort(sites=list(sites), rows=90, patients=90, least=5, outcomes={"0": 90 - events, "1": events})
    seen = cohort_for_sites(cohort)
    assert (seen and len(seen.outcomes)) == told
