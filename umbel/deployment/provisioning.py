"""Writing the folders of a federation: one for the coordinator, and one for each site."""

import re
from collections.abc import Sequence
from pathlib import Path
from string import Template

import tomli_w

from umbel.client.settings import IDENTITY_NAME
from umbel.common.config.settings import Settings, parse, read_toml, suggest
from umbel.common.errors import UsageError
from umbel.common.storage.files import write_atomic
from umbel.deployment import certificates
from umbel.deployment.coordinator import CoordinatorFolder
from umbel.deployment.identities import changed_roster
from umbel.deployment.records.site_keys import changing_keys
from umbel.privacy.secure_sum.keys import write_identity
from umbel.privacy.secure_sum.roster import IdentityRoster
from umbel.privacy.secure_sum.thresholds import LEAST_SITES
from umbel.transport.flower.fleet import INSTALL_COMMANDS, FleetTransport, installed_transport
from umbel.transport.flower.loopback import LOOPBACK

ROSTER_NAME = "roster.toml"
FLEET_PORT = 9092
CONTROL_PORT = 9093
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}")
_ADDRESS = re.compile(r"(?P<host>[A-Za-z0-9._-]+|\[[0-9A-Fa-f:]+\])(:(?P<port>\d{1,5}))?")


class FederationRecord(Settings):
    """The keys of federation.toml, from which a site that is added later gets its `[connection]`."""

    format: int = 1
    address: str
    transport: FleetTransport = "grpc"


def provision(
    root: Path,
    *,
    address: str | None = None,
    sites: Sequence[str] = (),
    revoke: Sequence[str] = (),
    identities: Sequence[str] = (),
    pooled: bool = False,
    transport: str | None = None,
    control_port: int = CONTROL_PORT,
) -> list[str]:
    """Create or change a federation's folders under `root`, and return a line about each thing done.

    Files that a user may have edited are never rewritten. `umbel.provision` describes the arguments.
    """
    record = root / "federation.toml"
    admitted = root / "coordinator" / "sites"
    known = [path.stem for path in admitted.glob("*.pub")]
    _check_names(sites, revoke, known)
    if transport is not None and transport not in INSTALL_COMMANDS:
        raise UsageError(f"--transport {transport!r}: choose grpc or https.", code="bad-transport")
    if not record.exists():
        if address is None:
            raise UsageError(
                "A new federation needs --address: the HOST[:PORT] at which sites reach the coordinator.",
                code="address-missing",
            )
        if root.exists() and (not root.is_dir() or not all(path.is_dir() for path in root.rglob("*"))):
            raise UsageError(
                f"{root} holds files and is not a federation. Choose another folder.", code="not-a-federation"
            )
    staying = [*(name for name in known if name not in revoke), *sites]
    new = [name for name in sites if name not in known or name in revoke]
    before = IdentityRoster.read(root / ROSTER_NAME) if (root / ROSTER_NAME).exists() else IdentityRoster(sites={})
    roster, keys = changed_roster(before, identities, revoke=revoke, admitted=staying, new=new)
    demands_sum = not pooled and len(set(staying)) >= LEAST_SITES and bool(roster.sites)
    earlier_record = parse(FederationRecord, read_toml(record)) if record.exists() else None
    federation = _changed_record(earlier_record, address, transport)
    done = _write_coordinator(root, federation, earlier_record, control_port) if address else []
    if federation != earlier_record:
        write_atomic(record, tomli_w.dumps(federation.model_dump()).encode())
    if earlier_record and earlier_record.transport != federation.transport:
        done.append(
            f"The transport has changed, and all keys stay. On the coordinator and at each site, stop Umbel, run "
            f'`{INSTALL_COMMANDS[federation.transport]}`, set transport = "{federation.transport}" in coordinator.toml '
            "or under [connection] in site.toml, and start Umbel again."
        )
    with changing_keys(CoordinatorFolder(root / "coordinator")):
        for name in revoke:
            (admitted / f"{name}.pub").unlink()
            done.append(f"Revoked {name}.")
        for name in sites:
            folder = root / "sites" / name
            if name not in new:
                done.append(f"{name} is admitted already.")
                continue
            write_atomic(folder / "ca.pem", (root / "coordinator" / "ca.pem").read_bytes())
            _write_once(folder / "site.toml", _site_file(name, federation, pooled, demands_sum))
            if name in keys:
                write_identity(folder / IDENTITY_NAME, keys[name])
            certificates.write_node_key(folder / "site.key", admitted / f"{name}.pub")
            done.append(f"Wrote {folder}. Hand it to that site alone.")
    if roster.fingerprint != before.fingerprint:
        done += _write_roster(root, roster, before, staying)
    if demands_sum and new and len(before.sites) < LEAST_SITES and (earlier := sorted(set(staying) - set(new))):
        done.append(
            f"The new site.toml demands the secure sum. Have {', '.join(earlier)} set secure_aggregation = true and "
            f'roster_path = "{ROSTER_NAME}" under [policy] too, since all sites of a sum must pin the same roster.'
        )
    return done


def _changed_record(earlier: FederationRecord | None, address: str | None, transport: str | None) -> FederationRecord:
    """Return the record with the given changes. A new federation takes the installed Flower's transport by default."""
    table = earlier.model_dump() if earlier else {"transport": transport or installed_transport()}
    if address is not None:
        table["address"] = "{}:{}".format(*split_address(address, key="--address"))
    if transport is not None:
        table["transport"] = transport
    return parse(FederationRecord, table)


def _site_file(name: str, federation: FederationRecord, pooled: bool, demands_sum: bool) -> str:
    policy = template("trial-policy.toml") if pooled else template("policy.toml", unless="" if demands_sum else "# ")
    connection = {"address": federation.address, "transport": federation.transport}
    return template("site.toml", name=name, **connection, pooled=str(pooled).lower(), policy=policy.rstrip())


def _write_roster(root: Path, roster: IdentityRoster, before: IdentityRoster, admitted: Sequence[str]) -> list[str]:
    """Write the roster, and copy it to each site's folder under `root` that has no roster or has the previous one."""
    roster.write(root / ROSTER_NAME)
    for name in admitted:
        copy = root / "sites" / name / ROSTER_NAME
        if copy.parent.is_dir() and (not copy.exists() or IdentityRoster.read(copy).fingerprint == before.fingerprint):
            roster.write(copy)
    done = [
        f"Wrote {root / ROSTER_NAME}, with {len(roster.sites)} site(s). Each of them needs this copy of it.",
        f"Its fingerprint is {roster.fingerprint}",
    ]
    if roster.provisioned:
        done.append(
            f"The keys of {', '.join(roster.provisioned)} were made here, so the roster holds only against a "
            "coordinator that follows the protocol. For more, have each send the line of `umbel site --identity`."
        )
    if missing := sorted(set(admitted) - roster.sites.keys()):
        done.append(f"It has no identity yet for {', '.join(missing)}.")
    return done


def template(file: str, /, **values: object) -> str:
    """Return the text of a file in templates/, with its `$name` placeholders filled in from `values`."""
    return Template((Path(__file__).parent / "templates" / file).read_text(encoding="utf-8")).substitute(values)


def split_address(address: str, *, key: str) -> tuple[str, int]:
    """Split HOST[:PORT] into a host and a port, by default the fleet port. `key` names the setting in an error."""
    match = _ADDRESS.fullmatch(address)
    if match is None or not 0 < int(match["port"] or FLEET_PORT) < 65536:
        raise UsageError(f"{key}: {address!r} is not HOST or HOST:PORT.", code="bad-address")
    return match["host"], int(match["port"] or FLEET_PORT)


def _write_coordinator(
    root: Path, federation: FederationRecord, earlier: FederationRecord | None, control_port: int
) -> list[str]:
    host, port = split_address(federation.address, key="--address")
    folder = root / "coordinator"
    if not (folder / "ca.pem").exists():
        certificates.write_authority(folder / "ca.pem", root / "ca.key")
    certificates.write_server_certificate(
        folder / "server.pem", folder / "server.key", authority_key=root / "ca.key", hosts=[host.strip("[]"), LOOPBACK]
    )
    if host in (LOOPBACK, "localhost"):
        interface = LOOPBACK
    elif host.startswith("["):
        interface = "[::]"
    else:
        interface = "0.0.0.0"
    settings = {"listen": f"{interface}:{port}", "transport": federation.transport, "control_port": control_port}
    _write_once(folder / "coordinator.toml", template("coordinator.toml", **settings))
    _write_once(folder / "app" / "pyproject.toml", template("app.toml"))
    done = [f"Wrote {folder}, with a certificate for {host} that lasts {certificates.SERVER_DAYS} days."]
    if earlier and earlier.address != federation.address:
        done.append(
            f'The address has changed. Set listen = "{interface}:{port}" in coordinator.toml, have each site set '
            f'address = "{federation.address}" in its site.toml, and restart them all.'
        )
    return done


def _check_names(sites: Sequence[str], revoke: Sequence[str], known: Sequence[str]) -> None:
    for name in sites:
        if not _NAME.fullmatch(name) or name == "server":
            raise UsageError(
                f"--site {name!r}: use up to 64 letters, digits, dots, dashes or underscores, and not 'server'.",
                code="bad-site-name",
            )
    for names, flag in ((sites, "--site"), (revoke, "--revoke")):
        if len({name.lower() for name in names}) < len(names):
            raise UsageError(f"{flag} has a name twice.", code="repeated-site-name")
    for name in revoke:
        if name not in known:
            raise UsageError(
                f"--revoke {name}: no such site is admitted. {suggest(name, known) if known else ''}",
                code="site-not-admitted",
            )


def _write_once(path: Path, text: str) -> None:
    if not path.exists():
        write_atomic(path, text.encode())
