"""The row "all examples together" in the report and the model card."""

from umbel.reports.scores.site_results import as_seen_by, site_notes, site_sections, site_table

OWN = {"n": 40, "metrics": {"auroc": {"value": 0.7}}}
STORED = {
    "round": 3,
    "unheard": 0,
    "sites": {"east": OWN, "north": OWN, "south": {"note": "it has too few patients"}},
    "summary": {"auroc": {"overall": 0.75, "unweighted_mean": 0.7}},
}
POOLED = {"auroc": {"value": 0.75, "low": 0.6, "high": 0.85}, "f1": {"value": None, "undefined": "no positives"}}
RESULTS = STORED | {"overall": {"sites": ["east", "north"], "n": 80, "metrics": POOLED}}


def test_the_row_has_every_pooled_metric_with_its_interval():
    header, rows = site_table(RESULTS)
    assert header == ["Site", "n", "auroc", "f1"]
    assert rows[3] == ["all examples together", "80", "0.750 (0.600 to 0.850)", "undefined"]
    assert "no positives" in " ".join(site_sections(RESULTS)[0][0].notes)


def test_a_file_without_the_key_still_has_its_row():
    assert site_table(STORED)[1][3] == ["all examples together", "", "0.750"]
    assert site_table(as_seen_by(STORED, "east"))[1][1] == ["all examples together", "", "0.750"]


def test_the_covered_sites_are_named_only_if_some_are_missing():
    assert "east, north" in site_notes(RESULTS)[0]
    assert "east" not in " ".join(site_notes(RESULTS | {"sites": {"east": OWN, "north": OWN}}))


def test_a_site_sees_the_pooled_row_and_no_other_sites_name():
    seen = as_seen_by(RESULTS, "east")
    assert site_table(seen)[1][1] == site_table(RESULTS)[1][3]
    assert "east, 1 other" in site_notes(seen)[0]
    assert "north" not in str(seen)
    assert "south" not in str(seen)
