"""Writing the folders of a federation: one for the coordinator, and one for each site."""

import re
from collections.abc import Sequence
from pathlib import Path
from string import Template

from umbel.common.config.settings import read_toml, suggest
from umbel.common.errors import UsageError
from umbel.common.storage.files import write_atomic
from umbel.deployment import certificates
from umbel.deployment.identities import changed_roster
from umbel.deployment.processes import LOOPBACK

FLEET_PORT = 9092
CONTROL_PORT = 9093
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}")
_ADDRESS = re.compile(r"(?P<host>[A-Za-z0-9._-]+|\[[0-9A-Fa-f:]+\])(:(?P<port>\d{1,5}))?")


def provision(
    root: Path,
    *,
    address: str | None = None,
    sites: Sequence[str] = (),
    revoke: Sequence[str] = (),
    identities: Sequence[str] = (),
    pooled: bool = False,
    control_port: int = CONTROL_PORT,
) -> list[str]:
    """Create the federation or change it, and say what was done. No file that a user may have edited is rewritten."""
    record = root / "federation.toml"
    admitted = root / "coordinator" / "sites"
    known = [path.stem for path in admitted.glob("*.pub")]
    _check_names(sites, revoke, known)
    if not record.exists():
        if address is None:
            raise UsageError("A new federation needs --address: the HOST[:PORT] at which sites reach the coordinator.")
        if root.exists() and (not root.is_dir() or not all(path.is_dir() for path in root.rglob("*"))):
            raise UsageError(f"{root} holds files and is not a federation. Choose another folder.")
    staying = [*(name for name in known if name not in revoke), *sites]
    roster = changed_roster(root / "roster.toml", identities, revoke=revoke, admitted=staying)
    done = _write_coordinator(root, address, control_port) if address else []
    for name in revoke:
        (admitted / f"{name}.pub").unlink()
        done.append(f"Revoked {name}.")
    for name in sites:
        folder = root / "sites" / name
        if name in known and name not in revoke:
            done.append(f"{name} is admitted already.")
            continue
        write_atomic(folder / "ca.pem", (root / "coordinator" / "ca.pem").read_bytes())
        values = {"name": name, "address": read_toml(record)["address"], "pooled": str(pooled).lower()}
        _write_once(folder / "site.toml", template("site.toml", **values))
        certificates.write_node_key(folder / "site.key", admitted / f"{name}.pub")
        done.append(f"Wrote {folder}. Hand it to that site alone.")
    if roster:
        roster.write(root / "roster.toml")
        done.append(f"Wrote {root / 'roster.toml'}, with {len(roster.sites)} site(s). Hand a copy to each of them.")
        done.append(f"Its fingerprint is {roster.fingerprint}")
        if missing := sorted(set(staying) - roster.sites.keys()):
            done.append(f"It has no identity yet for {', '.join(missing)}.")
    return done


def template(file: str, /, **values: object) -> str:
    return Template((Path(__file__).parent / "templates" / file).read_text(encoding="utf-8")).substitute(values)


def split_address(address: str, *, key: str) -> tuple[str, int]:
    match = _ADDRESS.fullmatch(address)
    if match is None or not 0 < int(match["port"] or FLEET_PORT) < 65536:
        raise UsageError(f"{key}: {address!r} is not HOST or HOST:PORT.")
    return match["host"], int(match["port"] or FLEET_PORT)


def _write_coordinator(root: Path, address: str, control_port: int) -> list[str]:
    host, port = split_address(address, key="--address")
    folder = root / "coordinator"
    if not (folder / "ca.pem").exists():
        certificates.write_authority(folder / "ca.pem", root / "ca.key")
    certificates.write_server_certificate(
        folder / "server.pem", folder / "server.key", authority_key=root / "ca.key", hosts=[host.strip("[]"), LOOPBACK]
    )
    interface = LOOPBACK if host in (LOOPBACK, "localhost") else "[::]" if host.startswith("[") else "0.0.0.0"
    _write_once(
        folder / "coordinator.toml",
        template("coordinator.toml", listen=f"{interface}:{port}", control_port=control_port),
    )
    _write_once(folder / "app" / "pyproject.toml", template("app.toml"))
    record = root / "federation.toml"
    address = f"{host}:{port}"
    done = [f"Wrote {folder}, with a certificate for {host} that lasts {certificates.SERVER_DAYS} days."]
    if record.exists() and read_toml(record)["address"] != address:
        done.append(
            f'The address has changed. Set listen = "{interface}:{port}" in coordinator.toml, have each site set '
            f'address = "{address}" in its site.toml, and restart them all.'
        )
    write_atomic(record, f'format = 1\naddress = "{address}"\n'.encode())
    return done


def _check_names(sites: Sequence[str], revoke: Sequence[str], known: Sequence[str]) -> None:
    for name in sites:
        if not _NAME.fullmatch(name) or name == "server":
            raise UsageError(
                f"--site {name!r}: use up to 64 letters, digits, dots, dashes or underscores, and not 'server'."
            )
    for names, flag in ((sites, "--site"), (revoke, "--revoke")):
        if len({name.lower() for name in names}) < len(names):
            raise UsageError(f"{flag} has a name twice.")
    for name in revoke:
        if name not in known:
            raise UsageError(f"--revoke {name}: no such site is admitted. {suggest(name, known) if known else ''}")


def _write_once(path: Path, text: str) -> None:
    if not path.exists():
        write_atomic(path, text.encode())
