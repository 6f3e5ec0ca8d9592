import stat
from pathlib import Path

import pytest
import tomli_w
from cryptography import x509
from cryptography.x509.verification import PolicyBuilder, Store

import umbel
from tests.support.errors import raises
from tests.support.hospitals import STRICT, edit
from tests.support.runs import PROVIDER_DP
from tests.tasks.test_image import write_images
from umbel.client.settings import read_site_file
from umbel.common.config.overrides import apply_overrides
from umbel.common.config.settings import read_toml
from umbel.deployment.check import check_site
from umbel.deployment.identities import describe_roster
from umbel.deployment.processes import rotate
from umbel.privacy.ledger import Ledger

SITE = Path("fed/sites/north")


@pytest.fixture(autouse=True)
def _provisioned(_in_own_folder):
    umbel.provision("fed", address="localhost:7000", sites=["north", "south"])


def test_keys_are_private_and_each_folder_holds_only_its_own():
    keys = sorted(Path("fed").rglob("*.key"))
    own = [f"fed/sites/{site}/{name}.key" for site in ("north", "south") for name in ("identity", "site")]
    assert list(map(str, keys)) == ["fed/ca.key", "fed/coordinator/server.key", *own]
    assert {stat.S_IMODE(key.stat().st_mode) for key in keys} == {0o600}
    settings = read_site_file(SITE / "site.toml")
    assert (settings.name, settings.connection.address) == ("north", "localhost:7000")


def test_the_servers_certificate_verifies_against_the_sites_copy_of_the_ca():
    authority, server = (
        x509.load_pem_x509_certificate(path.read_bytes())
        for path in (SITE / "ca.pem", Path("fed/coordinator/server.pem"))
    )
    verifier = PolicyBuilder().store(Store([authority])).build_server_verifier(x509.DNSName("localhost"))
    assert verifier.verify(server, []) == [server, authority]


def test_adding_revoking_and_renewing_keep_what_a_site_has_edited():
    (SITE / "site.toml").write_text("edited")
    old_key, authority = (SITE / "site.key").read_bytes(), (SITE / "ca.pem").read_bytes()
    umbel.provision("fed", sites=["north", "east"], revoke=["south"])
    assert sorted(path.stem for path in Path("fed/coordinator/sites").iterdir()) == ["east", "north"]
    assert (SITE / "site.key").read_bytes() == old_key
    umbel.provision("fed", address="localhost:7000", sites=["north"], revoke=["north"])
    assert (SITE / "site.key").read_bytes() != old_key
    assert ((SITE / "site.toml").read_text(), (SITE / "ca.pem").read_bytes()) == ("edited", authority)
    with raises("site-not-admitted", "eats", "east", kind=umbel.UsageError):
        umbel.provision("fed", revoke=["eats"])


def local_findings(**keywords):
    """Those that come before the connection, which is not tried."""
    found = {}
    for subject, finding in check_site(SITE / "site.toml", **keywords):
        found[subject] = finding
        if subject == "policy":
            return found
    return found


def test_a_check_names_what_is_wrong_with_the_data_or_the_policy():
    with raises("site-not-ready", "policy.unit", kind=umbel.UsageError):
        local_findings()
    edit(SITE / "site.toml", {"policy.unit": "none"})
    with pytest.raises(umbel.UsageError, match=r"task\.path"):
        local_findings()
    write_images(SITE / "data")
    assert local_findings()["data"] == "8 training examples"
    Path("e.toml").write_text('[task]\nname = "image"\ndataset = "folder"\npath = "the coordinator\'s"')
    assert "would take part" in local_findings(experiment="e.toml")["experiment"]
    edit(SITE / "site.toml", {"policy": STRICT})
    with raises("task-keys-not-fixed", "task.classes", kind=umbel.UsageError):
        local_findings()
    with raises("experiment-refused", "policy.unit", kind=umbel.UsageError):
        local_findings(experiment="e.toml")


def test_the_check_of_a_trial_site_goes_on_without_a_data_folder():
    edit(SITE / "site.toml", {"pooled": True, "policy.unit": "none"})
    assert local_findings().keys() == {"device", "data", "policy"}
    write_images(SITE / "data")
    assert local_findings()["data"] == "8 training examples"


@pytest.mark.usefixtures("no_time_passes")
def test_a_check_says_how_many_rounds_the_budget_covers():
    write_images(SITE / "data", inner="patient")
    classes = sorted(path.name for path in (SITE / "data/train").iterdir())
    terms = {"providers": "folders", "classes": classes, "size": [8, 8], "channels": 1}
    covered = umbel.privacy(sample_rate=0.5, rounds=3, delta=1e-5, noise_multiplier=1.0)["policy_epsilon"]
    own = apply_overrides(read_toml(SITE / "site.toml"), {f"task.{key}": value for key, value in terms.items()})
    (SITE / "site.toml").write_text(
        tomli_w.dumps(own | {"policy": {"unit": "provider", "epsilon": covered + 0.01, "reply_seconds": 1}})
    )
    study = {"task": {"name": "image", "dataset": "folder", **terms}}
    found = local_findings(experiment=apply_overrides(study, PROVIDER_DP | {"rounds": 3}))
    assert found["experiment"].endswith(f"total to epsilon {covered:.3g}")
    with raises("budget-too-small", "policy.epsilon", " 3 ", kind=umbel.UsageError):
        local_findings(experiment=apply_overrides(study, PROVIDER_DP | {"rounds": 9}))
    capped = apply_overrides(study, PROVIDER_DP | {"rounds": 200, "privacy.epsilon": 5})
    with Ledger(SITE / "state/ledger.jsonl").locked():  # as while the site trains
        assert "would take part; 2 rounds" in local_findings(experiment=capped)["experiment"]


def test_an_identity_key_that_others_can_read_is_refused():
    umbel.provision("three", address="127.0.0.1", sites=["north", "south", "east"])
    settings = read_site_file(Path("three/sites/north/site.toml"))
    assert "3 sites" in describe_roster(settings)
    Path("three/sites/north/identity.key").chmod(0o644)
    with raises("readable-key", "identity.key", kind=umbel.UsageError):
        describe_roster(settings)


def test_a_site_does_not_start_with_a_readable_key_or_a_corrupt_ledger():
    (SITE / "state").mkdir()
    (SITE / "state/ledger.jsonl").write_text("{}")
    with raises("corrupt-ledger", "ledger.jsonl", kind=umbel.UsageError):
        umbel.site(SITE)
    (SITE / "site.key").chmod(0o644)
    with raises("readable-key", "site.key", kind=umbel.UsageError):
        umbel.site(SITE)


def test_a_federation_takes_its_sites_own_identities_and_loses_nothing(capsys):
    root = Path("federation")
    umbel.provision(root, address="localhost", sites=["a", "b", "c"])
    before = {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}
    for name in "aab":
        umbel.site(root / "sites" / name, identity=True)
    first, again, second = capsys.readouterr().out.split()
    assert first == again
    assert "The keys of c were made here" in umbel.provision(root, identities=[first, second])[-1]
    assert all(path.read_bytes() == content for path, content in before.items() if path.name != "roster.toml")
    assert len({path.read_bytes() for path in root.rglob("roster.toml")}) == 1
    roster = (root / "roster.toml").read_text()
    for line, code, name in [("a", "bad-identity-line", "'a'"), (f"d={first[2:]}", "site-not-admitted", "'d'")]:
        with raises(code, name, kind=umbel.UsageError):
            umbel.provision(root, sites=["e"], identities=[line])
    for line, words in {"c=12": r"sites\.c", f"c={first[2:]}": "same key"}.items():
        with pytest.raises(umbel.UsageError, match=words):
            umbel.provision(root, sites=["e"], identities=[line])
    assert ((root / "roster.toml").read_text(), (root / "sites/e").exists()) == (roster, False)
    umbel.provision(root, revoke=["a"])
    assert [line[2:] in (root / "roster.toml").read_text() for line in (first, second)] == [False, True]


def test_a_log_is_rotated_under_a_program_that_goes_on_writing(tmp_path, monkeypatch):
    monkeypatch.setattr("umbel.deployment.processes.MAX_LOG_BYTES", 10)
    log = tmp_path / "a.log"
    with log.open("ab", buffering=0) as writer:
        for line in (b"short\n", b"and now too long\n", b"next\n"):
            writer.write(line)
            rotate(log)
    assert (log.read_text(), (tmp_path / "a.log.1").read_text()) == ("next\n", "short\nand now too long\n")
