"""Each check on tables that have its fault, and on honest tables that look as if they had."""

import numpy as np
import pandas as pd
import pytest

from tests.support.findings import cohort, findings_of, keys_of

TABLE = cohort()
COUNT = len(TABLE)
AT_C = (TABLE.site == "c").to_numpy()
DIED = TABLE.died.to_numpy()


def draw(seed=1):
    return np.random.default_rng(seed)


def coded(values, code, every=15):
    return np.where(np.arange(COUNT) % every == 2, code, values)


def days(pattern):
    return (pd.Timestamp("2021-01-01") + pd.to_timedelta(draw().integers(0, 150, COUNT), "D")).strftime(pattern)


def at_c(values, **others):
    return np.where(AT_C, pd.Series(values).replace(others), values)


SEX = draw().choice(["female", "male"], COUNT)
FAULTS = {
    "likely-missing-code": {
        "999": coded(TABLE.age, 999),
        "one 999": coded(TABLE.age, 999, 1000),
        "99": coded(TABLE.age, 99),
        "99 among real values": coded(draw().integers(60, 140, COUNT), 99, 10),
        "888 and 999": coded(coded(TABLE.age, 888, 7), 999),
        "a registry's 990 to 999": coded(TABLE.age, draw().choice([988, 990, 991, 995, 998, 999], COUNT), 7),
        "a registry's 95 to 99": coded(draw().poisson(3, COUNT), draw().choice([95, 97, 98, 99], COUNT), 7),
        "9999": coded(draw().lognormal(5, 0.8, COUNT).round(), 9999),
        "99.9": coded(draw().normal(27, 4, COUNT).round(1), 99.9),
        "9 beside 0 and 1": coded(draw().integers(0, 2, COUNT), 9),
        "9 beside 1 to 5": coded(draw().integers(1, 6, COUNT), 9),
        "-1": coded(TABLE.age, -1),
        "-1 in a skewed column": coded(draw().lognormal(1, 1, COUNT).round(1), -1),
        "-1 in a count": coded(draw().geometric(0.3, COUNT) - 1, -1),
        "-9 beside 0 and 1": coded(draw().integers(0, 2, COUNT), -9),
        "-999 in a centred column": coded(draw().normal(size=COUNT), -999),
        "0": coded(draw().normal(220, 40, COUNT).round(), 0),
        "0 throughout a site": np.where(AT_C, 0, draw().normal(220, 40, COUNT).round()),
    },
    "id-as-input": {
        "row number": np.arange(COUNT),
        "row number at each site": np.arange(COUNT) // 3,
        "shuffled": draw().permutation(COUNT) + 1001,
        "shuffled, with gaps": draw().permutation(3 * COUNT)[:COUNT],
        "rising, with gaps": 4_000_000 + draw().integers(1, 900, COUNT).cumsum(),
        "long and random": draw().integers(10**7, 10**8, COUNT),
    },
    "date-as-input": {
        **{pattern: days(pattern) for pattern in ("%Y-%m-%d", "%d.%m.%Y", "%m/%d/%y", "%d-%b-%Y", "%b %d, %Y")},
        "with a time": days("%Y-%m-%d %H:%M:%S"),
        "SAS": days("%d%b%Y"),
        "20210315": days("%Y%m%d").astype(int),
        "15032021": days("%d%m%Y").astype(int),
    },
    "outcome-leak": {
        "a category": np.where(DIED, "deceased", draw().choice(["home", "rehab"], COUNT)),
        "a code in the middle": np.where(DIED, 2, draw().choice([1, 3], COUNT)),
        "with two errors": np.where(np.arange(COUNT) < 2, 1 - DIED, DIED),
        "being filled": np.where(DIED, draw().normal(30, 9, COUNT), np.nan),
        "being filled for most": np.where(DIED & (draw().random(COUNT) < 0.85), draw().normal(30, 9, COUNT), np.nan),
        "days to death": np.where(DIED, draw().integers(1, 365, COUNT), 365),
    },
    "other-unit": {
        "haemoglobin": draw().normal(13, 2, COUNT) * np.where(AT_C, 0.6206, 1),
        "metres": draw().normal(170, 9, COUNT) * np.where(AT_C, 0.01, 1),
        "pounds": draw().normal(80, 16, COUNT) * np.where(AT_C, 2.205, 1),
        "creatinine": TABLE.creatinine * np.where(AT_C, 88.4, 1),
        "skewed, times 10": draw().lognormal(1, 0.9, COUNT) * np.where(AT_C, 10, 1),
        "Fahrenheit": draw().normal(37, 0.7, COUNT) * np.where(AT_C, 1.8, 1) + 32 * AT_C,
        "standardised at one site": np.where(AT_C, (TABLE.age - 60) / 11, TABLE.age),
    },
    "mixed-units": {
        "some metres": draw().normal(170, 9, COUNT).round() / coded(1, 100),
        "one metre": draw().normal(170, 9, COUNT).round() / coded(1, 100, 1000),
        "creatinine": TABLE.creatinine * coded(1, 88.4, 5),
    },
    "blank-for-no": {
        "everywhere": coded(np.nan, 1, 4),
        "at one site": np.where(AT_C, coded(np.nan, 1, 4), coded(0, 1, 4)),
    },
    "clock-as-input": {"a duration": [f"{each // 12}:{each % 12 * 5:02}" for each in draw().integers(6, 30, COUNT)]},
    "other-coding": {
        "1 and 2": draw().integers(0, 2, COUNT) + AT_C,
        "1 to 4": draw().integers(0, 4, COUNT) + AT_C,
        "other words": at_c(SEX, female="Frau", male="Herr"),
        "one other word": at_c(draw().choice(["never", "former", "current"], COUNT), former="ex"),
    },
    "other-spelling": {
        "case": at_c(SEX, male="Male"),
        "case within a site": coded(SEX, "MALE"),
        "initials": at_c(SEX, female="F", male="M"),
        "initials within a site": np.where(coded(0, 1, 5), [each[0].upper() for each in SEX], SEX),
        "a slip": at_c(SEX, female="femal"),
    },
}
HONEST = {
    "z-scores": draw().normal(size=COUNT).round(3),
    "older patients": TABLE.age + 20 * AT_C,
    "children": np.where(AT_C, draw().integers(0, 18, COUNT), TABLE.age),
    "sicker, skewed": draw().lognormal(1, 1, COUNT) * np.where(AT_C, 3, 1),
    "sicker, counted": draw().poisson(np.where(AT_C, 6, 2)),
    "sicker, yes or no": (draw().random(COUNT) < np.where(AT_C, 0.9, 0.05)).astype(int),
    "zero-inflated": np.where(draw().random(COUNT) < np.where(AT_C, 0.3, 0.9), 0, draw().normal(50, 8, COUNT)),
    "a year": draw().integers(1995, 2022, COUNT),
    "a saturation": (100 - draw().poisson(2, COUNT)).clip(0, 99),
    "a saturation up to 100": draw().choice([88, 92, 95, 96, 97, 98, 100, *[99] * 7], COUNT),
    "newborns and adults": draw().lognormal(0, 0.15, COUNT) * coded(78, 3.3, 5),
    "half the assay's limit": coded(draw().normal(50, 6, COUNT).round(), 0.5, 5),
    "1 throughout a site, with gaps": coded(np.where(AT_C, 1, draw().integers(0, 2, COUNT)), np.nan, 14),
    "titres": draw().choice(["1:10", "1:20", "1:40", "1:80"], COUNT),
    "minus one and one": draw().choice([-1, 1], COUNT),
    "a change": draw().normal(3, 2, COUNT).round().clip(-1),
    "costs": draw().lognormal(9, 1, COUNT).round(),
    "platelets": draw().normal(250_000, 60_000, COUNT).round(),
    "two stray zeros": coded(draw().normal(130, 20, COUNT).round(), 0, 200),
    "a strong predictor": draw().normal(2.6 * DIED, 1),
    "a good test": np.where(draw().random(COUNT) < 0.05, 1 - DIED, DIED),
    "stages": at_c(draw().choice(["stage I", "stage II", "stage III"], COUNT), **{"stage III": "stage II"}),
    "blood groups": draw().choice(["A+", "A-", "AB+", "AB-", "B+"], COUNT),
    "genotypes": draw().choice(["AA", "Aa", "aa"], COUNT),
}


@pytest.mark.parametrize(("code", "case"), [(code, case) for code, cases in FAULTS.items() for case in cases])
def test_a_fault_is_found_and_nothing_else(code, case):
    assert keys_of(TABLE.assign(x=FAULTS[code][case])) == {f"{code}:x"}


def test_honest_columns_raise_nothing():
    assert keys_of(TABLE.assign(**HONEST)) == set()


def test_a_name_tells_what_the_shape_cannot():
    zeros = coded(draw().normal(50, 8, COUNT).round(), 0, 5)
    named = {"dose_mg": zeros, "PatientID": np.arange(COUNT) // 7, "visit date": draw().integers(44000, 44100, COUNT)}
    assert keys_of(TABLE.assign(**named)) == {"id-as-input:PatientID", "date-as-input:visit date"}


def test_a_few_impossible_zeros_are_found_where_they_would_move_the_fit():
    named = {
        "bmi": coded(draw().normal(27, 4, COUNT).round(1), 0, 200),
        "sodium": coded(draw().normal(140, 4, COUNT).round(), 0, 1000),
        "pulse": coded(draw().normal(80, 15, COUNT).round(), 0, 1000),
        "weight_loss": coded(draw().exponential(4, COUNT).round(1), 0, 200),
    }
    assert keys_of(TABLE.assign(**named)) == {"likely-missing-code:bmi", "likely-missing-code:sodium"}


def test_all_the_spellings_of_a_column_are_named_at_once():
    (found,) = findings_of(TABLE.assign(x=draw().choice(["Yes", "No"] * 5 + ["yes", "no", "Y", "N"], COUNT)))
    assert all(repr(each) in found.found for each in ("yes", "no", "Y", "N"))


def test_the_codes_to_declare_are_given():
    (found,) = findings_of(TABLE.assign(x=coded(coded(coded(TABLE.age, 888, 7), 999), -1, 11)))
    assert found.values == (-1, 888, 999)


@pytest.mark.parametrize(("sites", "wrong"), [("abc", "c"), ("aab", "b"), ("abcde", "de"), ("ab" * 20 + "c", "c")])
@pytest.mark.parametrize("factor", [0.01, 2.54, 1000])
def test_the_sites_in_the_rarer_unit_are_named(sites, wrong, factor):
    table = cohort(sites=sites)
    (found,) = findings_of(
        table.assign(x=draw().normal(170, 9, COUNT) * np.where(table.site.isin([*wrong]), factor, 1))
    )
    assert (found.code, found.sites) == ("other-unit", tuple(wrong))


def test_a_number_that_restates_a_numeric_outcome_is_a_leak():
    stay = draw().lognormal(2, 1, COUNT)
    table = TABLE.assign(died=stay, hours=(24 * stay).round(), related=stay * draw(2).lognormal(0, 0.2, COUNT))
    assert keys_of(table, is_number=True) == {"outcome-leak:hours"}


def test_a_doubled_export_is_found_in_whole_in_part_and_under_new_row_numbers():
    doubled = pd.concat([TABLE, TABLE[AT_C]])
    (found,) = findings_of(doubled)
    assert (found.code, found.where) == ("doubled-rows", "c")
    assert keys_of(doubled.assign(row=np.arange(len(doubled)))) == {"doubled-rows", "id-as-input:row"}
    assert keys_of(doubled.drop(columns="creatinine")) == {"doubled-rows"}
    richer = TABLE.assign(weight=draw().normal(80, 15, COUNT).round())
    assert keys_of(pd.concat([richer, richer[:60]])) == {"doubled-rows"}


@pytest.mark.parametrize("count", [12, 60, 3000])
def test_equal_rows_are_honest_in_a_table_of_few_values(count):
    table = cohort(count).drop(columns="creatinine")
    assert keys_of(table) == keys_of(table.drop(columns="age")) == set()
    assert keys_of(table.assign(born=2020 - table.age, decade=table.age // 10, months=12 * table.age)) == set()


@pytest.mark.parametrize("sites", ["abc", "a" * 60 + "b" * 35 + "ccdde"], ids=["even", "tiny sites"])
def test_thousands_of_honest_columns_raise_nothing(sites):
    generator = draw()
    shape = (120, 400)
    levels = generator.lognormal(2, 2, shape[1])
    blocks = [
        generator.normal(size=shape).round(2),
        generator.lognormal(0, 1.5, shape) * levels,
        generator.negative_binomial(0.5, 0.5 / (0.5 + levels), shape),
        generator.poisson(levels, shape),
        generator.binomial(2, generator.uniform(0.01, 0.99, shape[1]), shape),
        generator.normal(levels, levels / 3, shape).round(),
    ]
    wide = pd.DataFrame(np.hstack(blocks)).add_prefix("g")
    assert keys_of(cohort(120, sites=sites).join(wide)) == set()
