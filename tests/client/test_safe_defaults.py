"""A provisioned site gives away nothing that its operator didn't choose."""

import contextlib
import re
import tomllib
from dataclasses import replace
from pathlib import Path

import pytest

import umbel
from tests.support.errors import raises
from tests.support.hospitals import IMAGES, edit, submit, write_hospital, write_patients
from tests.support.provisioned import CHOSEN, IN_THE_CLEAR, NAMES, Hospitals, patients, provision, study
from tests.support.runs import lines
from umbel.client.settings import read_site_file
from umbel.client.site import Site
from umbel.common.failures import Failure
from umbel.common.model.layout import digest
from umbel.common.wire.frames import Action, Instruction, Status, seal
from umbel.deployment.check import check_site
from umbel.experiment import load_experiment, make_plan
from umbel.privacy.admission import own_cost

PUBLIC = {"task.ranges": {"age": [20, 90]}, "task.classes": ["0", "1"], "task.features": ["age"]}
CLIENT_DP = PUBLIC | {"privacy": {"unit": "client", "clip": 1.0, "noise_multiplier": 1.0}}
FOLDER = {"task": {"name": "image", "dataset": "folder", "hidden": [4], **IMAGES}, "clients.partition": "iid"}
ONE_RECORD = {"train.batch_size": 1, "train.steps": 1}


def sent(sites):
    """The actions that any site has answered with more than a refusal or a failure."""
    logs = [file.with_name("state") / "sent.jsonl" for file in sites.files]
    return {line["action"] for log in logs if log.exists() for line in lines(log) if line["status"] == "ok"} - {"poll"}


def test_a_site_whose_operator_has_chosen_nothing_sends_no_row():
    sites = provision(changes={})
    for changes in ({}, PUBLIC | {"task.public": True}):
        with pytest.raises(umbel.RunError, match=r"policy\.unit"):
            sites.submit(study(ONE_RECORD | changes))
    assert sent(sites) == set()


def test_a_site_whose_file_is_as_generated_sends_no_image():
    umbel.provision("federation", address="localhost", sites=["north"])
    write_patients("federation/sites/north/data", {f"p{number}": 2 for number in range(9)})
    sites = Hospitals([Path("federation/sites/north/site.toml").resolve()])
    with raises("sites-missing", "policy.unit"):
        sites.submit(study(FOLDER | ONE_RECORD | {"clients.count": 1}))
    assert sent(sites) == set()


@pytest.mark.parametrize("choice", ["provider", "none"])
def test_each_choice_of_the_template_is_a_whole_policy(choice):
    umbel.provision("federation", address="localhost", sites=NAMES)
    file = Path("federation/sites/north/site.toml")
    keys = 'unit = "provider"|epsilon|reply_seconds|max_providers' if choice == "provider" else 'unit = "none"'
    file.write_text(re.sub(rf"(?m)^# ({keys})", r"\1", file.read_text()))
    policy = read_site_file(file).policy
    assert (policy.unit, policy.secure_aggregation, policy.warnings()) == (choice, True, [])
    assert policy.needs_approval == (choice == "none")


@pytest.mark.parametrize(
    ("policy", "words"),
    [
        ({"unit": "example"}, "epsilon"),
        ({"unit": "provider"}, "epsilon"),
        ({"unit": "none", "roster_path": "roster.toml"}, "secure_aggregation"),
        ({"unit": "none", "secure_aggregation": True}, "roster_path"),
    ],
)
def test_a_half_set_policy_is_refused(policy, words):
    with raises("invalid-setting", words):
        read_site_file(write_hospital("north", policy))


def test_one_approval_covers_a_study_with_its_statistics_and_scores_and_nothing_else(capsys, monkeypatch):
    monkeypatch.setattr("umbel.server.statistics._APPROVAL_SECONDS", 0.4)
    sites = provision(changes={"policy.unit": "none"})
    chosen = {"task.features": ["age", "sex"]}
    with raises("no-statistics", Failure.AWAITS_APPROVAL.value):
        sites.stats(study(chosen))
    assert sent(sites) == set()
    umbel.site(sites.files[0], pending=True)
    request = capsys.readouterr().out
    assert "columns   age, disease, sex\n" in request
    assert "training on 4, 5, 6, 7, 8, 9, 10; test on 1, 2, 3" in request
    assert "could read patients' records from such updates" in request
    assert sites.approve() == [1, 1, 1]
    sites.stats(study(chosen))
    run = sites.submit(study(chosen))
    sites.work(run, "assess")
    assert (len(run.metrics()), len(run.site_results()["sites"]), sites.approve()) == (2, 3, [0, 0, 0])
    probing = run.config().task.options["statistics"]
    next(each for each in probing if each["name"] == "sex")["categories"].append("intersex")
    for other in ({}, chosen | ONE_RECORD, chosen | {"task.statistics": probing}):
        with pytest.raises(umbel.RunError, match=Failure.AWAITS_APPROVAL.value):
            sites.submit(study(other))


def test_a_column_that_is_offered_after_an_approval_needs_another(monkeypatch):
    monkeypatch.setattr("umbel.server.statistics._APPROVAL_SECONDS", 0.4)
    sites = provision(changes={"policy.unit": "none", "task.offer": {"age": {}, "disease": {}}})
    for _ in range(2):
        with raises("no-statistics", Failure.AWAITS_APPROVAL.value):
            sites.stats(study())
        assert sites.approve() == [1, 1, 1]
        sites.stats(study())
        sites.edit({"task.offer.chol": {}})


def test_submit_turns_the_secure_sum_on_and_claims_no_more_than_a_provisioned_roster_holds():
    sites = provision()
    run = sites.submit(study())
    assert run.config().secure_aggregation.enabled
    assert "demanded by east, north, south" in run.events()[0].detail
    assert all(line["masked"] for line in lines("federation/sites/north/state/sent.jsonl") if line["action"] == "train")
    assert "whoever provisioned the federation has seen keys" in " ".join(run.status()["guarantee"])


def test_only_the_sites_own_identities_earn_credit_for_peers(capsys):
    sites = provision({name: patients() for name in "abcd"})
    private = CLIENT_DP | {"privacy.noise": "distributed", "secure_aggregation.enabled": True, "clients.count": 4}
    plan = make_plan(load_experiment(study(private)).config, "0" * 16)
    assert own_cost(plan, read_site_file(sites.files[0]).policy).claimed == 1
    for file in sites.files:
        umbel.site(file, identity=True)
    umbel.provision("federation", identities=capsys.readouterr().out.split())
    assert own_cost(plan, read_site_file(sites.files[0]).policy).claimed == 2
    guarantee = sites.submit(study({"clients.count": 4})).status()["guarantee"]
    assert "A server that lies can't take the masks off" in " ".join(guarantee)


def test_a_private_plan_gets_no_statistics():
    sites = provision(changes=CHOSEN | IN_THE_CLEAR)
    plan = make_plan(load_experiment(study(CLIENT_DP)).config, "0" * 16).model_dump_json().encode()
    reply = sites.send("north", Instruction(Action.SURVEY, digest([plan])), plan)
    assert (reply.status, "privacy.unit" in reply.reason) == (Status.REFUSED, True)


def test_sites_that_are_asked_different_questions_unmask_no_sum_of_statistics(monkeypatch):
    """The others are asked of no column but the outcome, so that the total would be north's own."""
    sites = provision()
    answer, narrowed = Site.answer, []

    def ask_differently(site, raw, body):
        instruction = Instruction.decode(raw)
        if site.settings.name != "north" and instruction.action is not Action.POLL:
            if instruction.action is Action.SURVEY:
                narrowed.append(body := body.replace(b'"ignore":[]', b'"ignore":["age","chol","sex"]'))
            instruction = replace(instruction, plan=digest(narrowed[-1:]))
        return answer(site, instruction.encode(), body)

    monkeypatch.setattr(Site, "answer", ask_differently)
    with raises("no-statistics", kind=umbel.RunError):
        sites.stats(study())
    assert (b'"chol","sex"' in narrowed[0], sent(sites)) == (True, {"survey", "round_keys"})


def test_a_site_that_demands_client_level_privacy_gives_no_scores():
    sites = provision(changes=IN_THE_CLEAR | CHOSEN | {"policy.unit": "client"})
    run = sites.submit(study(CLIENT_DP))
    assert not run.site_results()["summary"]
    assert "north" not in sites.card("east")


def test_a_real_run_starts_with_all_its_sites():
    sites = provision(changes=CHOSEN | IN_THE_CLEAR)
    sites.files[1].with_name("patients.csv").unlink()
    with raises("sites-missing", f"north: {Failure.DATA.value}", kind=umbel.RunError):
        sites.submit(study(PUBLIC | {"task.public": True}))
    assert "train" not in sent(sites)


def test_a_card_has_the_totals_the_sites_own_row_and_the_count_of_those_that_trained():
    sites = provision(changes=CHOSEN | IN_THE_CLEAR)
    sites.submit(study({"rounds": 1, "clients.per_round": 2}))
    card = sites.card("north")
    assert ("| north |" in card, "all examples together" in card, "trained at 2 real site" in card) == (True,) * 3
    assert not re.search(r"\b(east|south)\b", card)


@pytest.mark.parametrize("consent", [False, True])
def test_a_sites_own_model_is_scored_elsewhere_only_with_its_consent_and_is_never_stored_there(consent):
    sites = provision(changes=CHOSEN | IN_THE_CLEAR)
    edit(sites.files[1], {"policy.share_own_model": consent})
    run = sites.submit(study({"strategy.only_site": "north"}))
    sites.work(run, "assess")
    assert ["metrics" in own for own in run.site_results()["sites"].values()] == [consent, True, consent]
    asked = {line["action"] for line in lines("federation/sites/east/state/sent.jsonl")}
    assert bool(asked & {"evaluate", "assess"}) == consent
    assert (sites.card("east"), "trained at 1 real site" in sites.card("north")) == ("", True)
    with contextlib.nullcontext() if consent else raises("no-consent"):
        sites.submit(study({"start_from": str(run.path)}))


def test_a_model_that_only_one_site_happened_to_train_is_its_own_too():
    sites = provision(changes=CHOSEN | IN_THE_CLEAR)
    run = sites.submit(study({"rounds": 1, "clients.per_round": 1}))
    scored = {name for name, own in run.site_results()["sites"].items() if "metrics" in own}
    assert {name for name in NAMES if sites.card(name)} == scored == run.trainers()


def test_a_class_folder_that_a_site_would_leave_out_stops_it_unless_its_operator_agrees():
    file = write_hospital("north", {})
    Path("north/data/train/light").rename("north/data/train/Light")
    plain = {"privacy.unit": "none"}
    with raises("sites-missing", Failure.UNKNOWN_CLASS.value):
        submit([file], plain)
    with raises("sites-missing", "task.other_classes"):
        submit([file], plain | {"task.other_classes": "skip"})
    edit(file, {"task.other_classes": "skip"})
    assert len(submit([file], plain | {"task.other_classes": "skip"}).metrics()) == 2


def test_a_check_drafts_an_offer_without_the_columns_that_name_patients():
    frame = patients(60).assign(name=[f"P {n}" for n in range(60)], number=range(7000, 7060), **{"Größe (cm)": 170})
    sites = provision({"north": frame}, CHOSEN | {"task.offer": None, "task.one_row_per_patient": None})
    with pytest.raises(umbel.UsageError, match="one_row_per_patient") as raised:
        list(check_site(sites.files[0]))
    draft = tomllib.loads(str(raised.value)[str(raised.value).index("[task.offer]") :])
    assert list(draft["task"]["offer"]) == ["age", "chol", "sex", "disease", "Größe (cm)"]


@pytest.mark.parametrize("strict", [False, True])
def test_a_check_takes_the_tutorials_study_under_each_choice(strict):
    private = PUBLIC | {
        "privacy": {"unit": "provider", "clip": 1.0, "epsilon": 2.0, "sample_rate": 0.1, "providers_per_round": 14}
    }
    experiment = study(private if strict else {})
    sites = provision()
    if strict:
        agreed = make_plan(load_experiment(experiment).config, "0" * 16).task.options | {"split_seed": 0}
        experiment["task"]["split_seed"] = 0
        sites.edit(
            {"policy.unit": "provider", "policy.epsilon": 50.0} | {f"task.{key}": each for key, each in agreed.items()}
        )
    findings = check_site(sites.files[0], experiment=experiment)
    assert "would take part" in next(finding for subject, finding in findings if subject == "experiment")
    assert not sites.files[0].with_name("state").exists()


def test_a_site_of_another_wire_version_is_refused_in_words(monkeypatch):
    file = write_hospital("north", {})
    monkeypatch.setattr("umbel.client.site.Site.answer", lambda *_: seal(Status.FAILED, [bytes(2)], version=1))
    with raises("sites-missing", "north", "version 1"):
        submit([file])
