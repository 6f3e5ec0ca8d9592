"""No number that leaves a site rests on a handful of patients, or gives them away as the rest of a total."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import umbel
from tests.support import tables
from tests.support.errors import raises
from tests.support.provisioned import CHOSEN, IN_THE_CLEAR, NAMES, patients, provision, study, table_keys
from tests.support.tasks import Blobs
from umbel.client.policy.least_sizes import tellable
from umbel.common.failures import Failure
from umbel.data.tables.summary import Column, summarise
from umbel.data.tables.totals import without_small_counts
from umbel.metrics import as_scores


def told(column, patients=None):
    (found,) = summarise(pd.DataFrame({"x": column}), patients=patients, least=5, most=200)
    return found


@given(st.lists(st.integers(0, 12), min_size=4, max_size=4), st.integers(1, 6))
def test_no_count_of_categories_and_no_rest_of_a_total_is_of_a_few_patients(sizes, visits):
    people = pd.Series(np.repeat(["a", "b", "c", None], sizes).tolist() + ["usual"] * 5, dtype="string")
    column = told(people.repeat(visits).reset_index(drop=True), np.arange(len(people)).repeat(visits))
    counts = [*column.categories.values(), column.missing, column.count - sum(column.categories.values())]
    assert all(count == 0 or count >= 5 * visits for count in counts)
    assert all((people == label).sum() >= 5 for label in column.categories)


@pytest.mark.parametrize("visits", [1, 6])
def test_the_moments_of_a_column_in_which_a_few_patients_stand_out_are_withheld(visits):
    patients = np.arange(100).repeat(visits)
    few, other_few = (told(np.repeat([0.0] * 99 + [dose], visits), patients) for dose in (37.5, 80.0))
    assert few == other_few
    assert (few.described()["mean"], few.described()["std"]) == (None, None)
    assert told(np.repeat([0.0] * 95 + [20.0] * 5, visits), patients).described()["mean"] == 1


def test_a_histogram_has_no_cell_in_which_one_patient_stands_out():
    column = told([0.0] * 50 + [10.0] * 30 + [20.0] * 19 + [37.5])
    assert (column.cells.values, column.cells.counts) == ([0, pytest.approx(14.35)], [50, 50])


def test_a_few_missing_cells_are_not_counted():
    ages = np.arange(100.0)
    column = told(np.where(ages == 3, np.nan, ages))
    assert (column.count, column.missing, column.cells.total, column.described()["missing"]) == (100, 0, 100, None)
    assert (column.mean, column.std) == pytest.approx((np.delete(ages, 3).mean(), np.delete(ages, 3).std(ddof=1)))


def test_a_site_describes_the_same_rows_whatever_a_study_splits_off_or_drops():
    frames = {name: patients(seed=seed).astype({"chol": float}) for seed, name in enumerate(NAMES)}
    frames["north"].loc[0, "chol"] = np.nan
    sites = provision(frames, CHOSEN | IN_THE_CLEAR)
    asked = [{}, {"task.test_share": 0.9}, {"task.split_seed": 3}, {"task.incomplete": "drop"}]
    first, *others, dropping = (sites.stats(study(changes)) for changes in asked)
    assert others == [first] * 2
    # This study has one patient fewer, so the site repeats what it has said, and marks that.
    assert dropping.sites["north"] == [each.model_copy(update={"outdated": True}) for each in first.sites["north"]]
    assert first.overall[0].mean == pytest.approx(pd.concat(frames.values()).age.mean())


def scores(labels, classes=2):
    generator = torch.Generator().manual_seed(0)
    return umbel.classification_metrics(torch.randn(len(labels), classes, generator=generator), torch.tensor(labels))


def test_scores_need_enough_patients_in_all_and_in_each_class():
    def told_of(found, rows_each):
        rows = np.arange(60)
        return tellable(Blobs(), found, umbel.Data(rows, providers=rows // rows_each), rows, least=5)

    balanced = scores([0] * 30 + [1] * 30)
    assert told_of(balanced, 6) is balanced
    assert told_of(balanced, 10) == {}
    plain = as_scores({"loss": 1.0})
    assert (told_of(plain, 12), told_of(plain, 15)) == (plain, {})
    assert told_of(scores([0] * 57 + [1] * 3), 1) == {}
    several = told_of(scores([0] * 30 + [1] * 28 + [2] * 2, 3), 1)
    assert [name for name, value in several.items() if not math.isnan(value)] == ["loss", "accuracy"]


def test_a_small_hospital_trains_and_gives_no_scores_and_a_tiny_one_does_neither():
    small = patients(60, 3).assign(disease=[1] * 4 + [0] * 56)
    sites = provision({"north": patients(), "small": small})
    # Whichever folds hold the ill patients, the test has at most four of them.
    runs = [sites.submit(study({"clients.count": 2, "task.test_share": 0.5, "seed": seed})) for seed in (0, 5)]
    notes = [run.site_results()["sites"]["small"].get("note", "") for run in runs]
    assert any(Failure.TOO_FEW_PATIENTS.value in note for note in notes)
    assert "small" not in sites.card("north")
    small[:4].to_csv(sites.files[1].with_name("patients.csv"), index=False)
    with pytest.raises(umbel.RunError, match=r"small: it has (fewer patients|no training data)"):
        sites.submit(study({"clients.count": 2}))


def visits(site, count=40):
    people = patients(count).assign(
        mrn=[f"{site}{n}" for n in range(count)], name=[f"Name {site}{n}" for n in range(count)]
    )
    return people.loc[people.index.repeat(6)]


def test_a_name_that_an_operator_offers_by_mistake_is_still_no_category():
    keys = table_keys(["age", "name", "mrn", "disease"]) | {"task.provider_column": "mrn"}
    sites = provision({name: visits(name) for name in NAMES}, CHOSEN | keys)
    with raises("identifier", "'name'"):
        sites.submit(study())
    asked = {"task.public": True, "task.classes": ["0", "1"]}
    with raises("identifier", "'name'"):
        sites.submit(study(asked | {"task.categories": {"name": ["Name north1"]}}))
    with raises("sites-missing", "'mrn'"):
        sites.submit(study(asked | {"task.features": ["mrn"], "task.categories": {"mrn": ["north1"]}}))


@pytest.mark.parametrize(
    ("rows_each", "changes"),
    [(1, {}), (6, {}), (20, {}), (6, {"task.provider_column": "mrn"}), (1, {"task.categorical": ["name"]})],
)
def test_in_a_simulation_names_are_no_categories_either(rows_each, changes):
    people = tables.study(60).assign(name=[f"Name {n}" for n in range(60)], mrn=range(60))
    path = tables.write_table("table.csv", people.loc[people.index.repeat(rows_each)])
    with raises("identifier", "'name'", "task.provider_column"):
        tables.train(path, changes)


def test_a_true_category_with_many_values_trains_once_it_is_declared():
    path = tables.write_table("table.csv", tables.study().assign(region=[f"r{n % 20}" for n in range(240)]))
    for declared in ({"task.one_row_per_patient": True}, {"task.categorical": ["region"]}):
        assert tables.train(path, declared | {"rounds": 1}).metrics


@pytest.mark.parametrize("named", [False, True], ids=["rows", "patients"])
def test_two_descriptions_never_differ_by_a_few_patients(named):
    def table(count):
        people = patients(100).assign(mrn=range(100))[:count]
        return people.loc[people.index.repeat(6 if named else 1)]

    keys = {"task.provider_column": "mrn", "task.one_row_per_patient": None} if named else {}
    sites = provision({"north": table(90)}, CHOSEN | keys)
    ages = []
    for count in (90, 91, 94, 95, 95):
        table(count).to_csv(sites.files[0].with_name("patients.csv"), index=False)
        ages.append(sites.stats(study({"clients.count": 1})).overall[0])
    assert [age.outdated for age in ages] == [False, True, True, False, False]
    assert [age.mean for age in ages] == pytest.approx([table(count).age.mean() for count in (90, 90, 90, 95, 95)])


class OwnTable(umbel.TableTask):
    def rows(self):
        return umbel.Data(pd.read_csv(self.path))

    def build_model(self):
        return torch.nn.Linear(self.preprocessing.width, 1)

    def load(self, split):
        raise AssertionError("the statistics are refused before any data is loaded")

    def loss(self, model, batch):
        raise AssertionError("nothing is trained")


def test_a_table_task_of_ones_own_must_know_its_patients_too():
    name = f"{__name__}:OwnTable"
    keys = {"task": {"path": "patients.csv"}, "allow.tasks": [name], **CHOSEN}
    sites = provision({"north": visits("north")})
    sites.edit(keys)
    own = study({"task": {"name": name}, "clients": {"count": 1}})
    with raises("no-statistics", Failure.PATIENTS_UNKNOWN.value):
        sites.stats(own)
    with raises("identifier"):
        umbel.simulate(own, overrides={"task.path": str(sites.files[0].with_name("patients.csv"))})


def graded(seed, counts):
    """A site's table with these counts of the grades I to IV, and with no grade for its other patients."""
    grades = np.repeat(["I", "II", "III", "IV"], counts).tolist()
    return patients(seed=seed).assign(grade=grades + [None] * (200 - len(grades)))


def graded_sites(policy=None, north=(150, 38, 10, 2), others=(120, 40, 25, 15)):
    frames = {"east": graded(0, others), "north": graded(1, north), "south": graded(2, others)}
    frames["north"] = frames["north"].astype({"chol": float})
    frames["north"].loc[:1, "chol"] = np.nan
    keys = table_keys(["age", "chol", "grade", "disease"])
    return provision(frames, CHOSEN | keys | (policy or {})), pd.concat(frames.values())


def overall(sites):
    return {each.name: each.described() for each in sites.stats(study()).overall}


def test_masked_statistics_have_table_ones_counts_so_that_their_difference_shows_nothing():
    sites, pooled = graded_sites()
    found = overall(sites)
    assert (found["grade"]["categories"], found["grade"]["withheld"]) == (pooled.grade.value_counts().to_dict(), 0)
    assert found["chol"]["missing"] == 2
    assert (found["chol"]["mean"], found["chol"]["std"]) == pytest.approx((pooled.chol.mean(), pooled.chol.std()))
    outlines = [bytes(each) for each in sites.messages if b'"site":"north"' in bytes(each)]
    assert outlines
    for flagged in (b'"IV"', b'"hides_missing":true', b'"has_unnamed":true', b'"hidden_categories":["'):
        assert not any(flagged in each for each in outlines)

    # A repeat of earlier statistics has the same exact counts, or the difference would again be the hidden ones.
    path = sites.files[1].with_name("patients.csv")
    pd.read_csv(path).iloc[[0, 1, *range(3, 200)]].to_csv(path, index=False)
    assert overall(sites)["grade"] == found["grade"] | {"outdated": True}


def test_a_level_that_is_rare_in_the_whole_study_does_not_follow_from_the_masked_totals():
    sites, _ = graded_sites(others=(120, 50, 30, 0))
    grade = overall(sites)["grade"]
    assert (grade["categories"], grade["withheld"]) == ({"I": 390, "II": 138}, 72)


@pytest.mark.parametrize(
    ("counts", "rows", "shown"),
    [
        ({"a": 90, "b": 40, "c": 30}, 160, "abc"),
        ({"a": 90, "b": 40, "c": 30}, 166, "ab"),  # the other six rows may be one patient's visits
        ({"a": 90, "b": 40, "c": 3}, 133, "a"),  # a site without a least size has named c
        ({"a": 90, "b": 30, "c": 30}, 152, "a"),
        ({"a": 3}, 4, ""),
    ],
)
def test_no_small_count_follows_from_the_counts_that_a_masked_total_shows(counts, rows, shown):
    column = without_small_counts(Column(name="x", kind="category", count=rows, categories=counts), 5)
    assert column.described()["categories"] == {label: counts[label] for label in shown}


def test_a_stray_label_does_not_hide_that_a_site_has_other_words():
    def smokers(seed, word, count):
        return patients(seed=seed).assign(smoking=[word] * count + ["never"] * (200 - count))

    frames = {"east": smokers(0, "current", 40), "north": smokers(1, "smoker", 40), "south": smokers(2, "current", 40)}
    frames["east"].loc[199, "smoking"] = "zzz"
    sites = provision(frames, CHOSEN | table_keys(["age", "smoking", "disease"]))
    assert "other-coding" in {each.code for each in sites.stats(study()).findings}


def test_statistics_with_and_without_a_site_are_refused_since_their_difference_is_that_sites():
    sites = provision({name: patients(seed=seed) for seed, name in enumerate([*NAMES, "west"])})
    everyone = study({"clients.count": 4})
    assert sites.stats(everyone) == sites.stats(everyone)
    with raises("no-statistics", "policy.revealed_peers", "west"):
        sites.stats(study({"clients.count": 4, "clients.sites": list(NAMES)}))


def test_a_site_that_sends_no_sums_keeps_its_own_sensitivity():
    figures = {"policy.figures": ["statistics", "evaluation", "loss"]}
    frames = {name: patients(600, seed) for seed, name in enumerate(NAMES)}
    run = provision(frames, CHOSEN | figures).submit(study({"strategy.weighting": "uniform", "rounds": 4}))
    assert all(own["metrics"]["sensitivity"]["value"] > 0 for own in run.site_results()["sites"].values())


@pytest.mark.parametrize("north", [(150, 38, 10, 2), (154, 38, 4, 4)], ids=["one rare level", "two"])
def test_in_the_clear_no_total_of_a_level_is_shown_that_lacks_a_sites_patients(north):
    sites, pooled = graded_sites(IN_THE_CLEAR, north)
    assert overall(sites)["grade"]["categories"] == pooled.grade.value_counts()[["I", "II"]].to_dict()
    assert not any(b"unhidden" in bytes(each) for each in sites.messages)


def test_with_the_default_masks_only_the_total_has_the_metrics_of_a_confusion_matrix():
    run = provision().submit(study())
    results = run.site_results()
    of_counts = {"sensitivity", "specificity", "ppv", "npv", "f1"}
    assert all(results["overall"]["metrics"][name]["value"] > 0 for name in of_counts)
    assert not results["summary"]["sensitivity"]["undefined_at"]
    for own in results["sites"].values():
        assert "auroc" in own["metrics"]
        assert not of_counts & own["metrics"].keys()
    assert "gives no sensitivity" in (umbel.export(run.path, out="model") / "model_card.md").read_text()
