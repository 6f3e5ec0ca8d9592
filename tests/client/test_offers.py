"""Sites with their own formats, names, codes and units train the model of the clean tables."""

from pathlib import Path

import pandas as pd
import pyreadstat
import torch

import umbel
from tests.support.hospitals import edit
from tests.support.provisioned import CHOSEN, NAMES, patients, provision, study
from tests.support.runs import weights
from tests.support.table_files import write_xlsx

COLUMNS = ("age", "chol", "sex", "fever", "disease")


def clean_table(seed):
    frame = patients(seed=seed).astype({"chol": float})
    frame.loc[::9, "chol"] = None
    fever = 36 + (frame.index * (seed + 3) % 41) / 10
    return frame.assign(fever=fever, patient=[f"p{row}" for row in frame.index])


def german(frame, folder):
    columns = {
        "Fall": frame.patient,
        "Alter": frame.age,
        "Chol (mmol/l)": (frame.chol / 38.67).fillna(-1),
        "Geschlecht": frame.sex.map({"female": "weiblich", "male": "männlich"}),
        "Temperatur °C": frame.fever,
        "Erkrankt": frame.disease.map({0: "FALSCH", 1: "WAHR"}),
    }
    pd.DataFrame(columns).to_csv(folder / "export.csv", sep=";", decimal=",", index=False, encoding="cp1252")
    offer = {
        "age": {"column": "Alter"},
        "chol": {"column": "Chol (mmol/l)", "scale": 38.67, "missing": [-1]},
        "sex": {"column": "Geschlecht", "values": {"weiblich": "female", "männlich": "male"}},
        "fever": {"column": "Temperatur °C"},
        "disease": {"column": "Erkrankt", "values": {"FALSCH": "0", "WAHR": "1"}},
    }
    return {"path": "export.csv", "provider_column": "Fall", "offer": offer}


def american(frame, folder):
    frame = frame.assign(fever=frame.fever * 1.8 + 32, sex=frame.sex.str[0].str.upper(), chol=frame.chol.fillna(999))
    rows = [["Cardiology registry"], list(frame.rename(columns={"fever": "Temp"})), *frame.to_numpy().tolist()]
    write_xlsx(folder / "export.xlsx", rows[:20], Current=rows)
    offer = {
        "age": {},
        "chol": {"missing": [999]},
        "sex": {"values": {"F": "female", "M": "male"}},
        "fever": {"column": "Temp", "scale": 5 / 9, "offset": -160 / 9},
        "disease": {},
    }
    return {"path": "export.xlsx", "provider_column": "patient", "sheet": "Current", "offer": offer}


def spss(frame, folder):
    coded = frame.assign(sex=frame.sex.map({"male": 1, "female": 2}), disease=2 - frame.disease, age=frame.age * 12)
    labels = {"sex": {1: "male", 2: "female"}, "disease": {1: "ill", 2: "well"}}
    options = {"variable_value_labels": labels, "missing_ranges": {"chol": [-9]}}
    pyreadstat.write_sav(coded.fillna(-9), folder / "export.sav", **options)
    offer = {name: {} for name in COLUMNS} | {
        "age": {"scale": 1 / 12},
        "disease": {"values": {"ill": "1", "well": "0"}},
    }
    return {"path": "export.sav", "provider_column": "patient", "offer": offer}


def test_three_real_sites_give_the_model_of_the_clean_tables():
    tables = {name: clean_table(seed) for seed, name in enumerate(NAMES)}
    plain = {"task.offer": {name: {} for name in COLUMNS}, "task.provider_column": "patient"}
    sites = provision(tables, CHOSEN | plain | {"task.one_row_per_patient": None})
    experiment = study({"task.test_share": 0, "evaluate.sites": False, "train.batch_size": 200})
    clean = sites.submit(experiment, "clean")
    for file, frame, export in zip(sites.files, tables.values(), (german, american, spss), strict=True):
        edit(file, {"task.offer": None})
        edit(file, {f"task.{key}": value for key, value in export(frame, file.parent).items()})
        file.with_name("patients.csv").unlink()
    torch.testing.assert_close(weights(sites.submit(experiment, "own").path), weights(clean.path), rtol=0, atol=1e-6)


def test_a_simulation_of_each_export_gives_the_model_of_its_clean_table():
    frame = clean_table(0)
    frame.to_csv("clean.csv", index=False)

    def trained(keys):
        task = {"name": "tabular", "target": "disease"} | keys
        settings = {"rounds": 1, "clients.count": 1, "train.lr": 0.1, "simulation.engine": "local"}
        return weights(umbel.simulate({"task": task}, overrides=settings).folder)

    clean = trained({"path": "clean.csv", "provider_column": "patient"})
    for export in (german, american, spss):
        torch.testing.assert_close(trained(export(frame, Path())), clean, rtol=0, atol=1e-6)
