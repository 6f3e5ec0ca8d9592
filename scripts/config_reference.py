"""Print docs/configuration.md from the schemas. `make docs` saves it."""

import json
import typing

from umbel.algorithms import ALGORITHMS
from umbel.attacks import ATTACKS
from umbel.client.settings import Allowed, Connection, Policy, SiteSettings
from umbel.common.codecs import CODECS
from umbel.common.config.schema import Config
from umbel.common.config.settings import Settings
from umbel.statistics.trees.model import TreesSettings
from umbel.strategies.aggregators import AGGREGATORS
from umbel.strategies.selection import SELECTIONS
from umbel.studies.file import StudyFile, TableSettings
from umbel.tasks import TASKS, Task
from umbel.tasks.tabular.offer import Offered

INTRODUCTION = """\
# Configuration

This page is made from the schema by `make docs`. Only `task.name` has no default.

- Paths in a file count from that file. Paths in a recipe or in `--set` count from the current folder.
- `--set key=value` takes TOML or a bare string, and `--set key=` unsets a key.
- Setting a kind, such as `uplink.codec` or `task.dataset`, drops the keys that the file had for the old kind.
  A new `task.name` keeps `task.path`.
  `train.epochs` and `train.steps` replace each other, as do `privacy.epsilon` and `privacy.noise_multiplier`.
- A file is UTF-8 or UTF-16 TOML of at most 64 MiB."""


def schema_of(annotation):
    """Return the settings class of a section, which may be optional, or None for a plain key."""
    kinds = () if typing.get_origin(annotation) is tuple else (annotation, *typing.get_args(annotation))
    return next((kind for kind in kinds if isinstance(kind, type) and issubclass(kind, Settings)), None)


def choices(annotation):
    if typing.get_origin(annotation) is typing.Literal:
        return [f"`{value}`" for value in typing.get_args(annotation)]
    return [choice for inner in typing.get_args(annotation) for choice in choices(inner)]


def table(title, schema):
    rows = []
    for name, field in schema.model_fields.items():
        if not schema_of(field.annotation):
            default = (
                "required" if field.is_required() else "" if field.default is None else f"`{json.dumps(field.default)}`"
            )
            if not field.description:
                raise SystemExit(f"{schema.__name__}.{name} needs a description.")
            options = ", ".join(choices(field.annotation))
            notes = ""
            if options:
                notes += f" Values: {options}."
            if issubclass(schema, Task) and name in schema.own_keys():
                notes += " A real site sets its own."
            rows.append(f"| `{name}` | {default} | {field.description}{notes} |")
    if rows:
        print(f"\n{title}\n\n| Key | Default | Meaning |\n|---|---|---|", *rows, sep="\n")


print(INTRODUCTION)
table("## Top level", Config)
for section, field in Config.model_fields.items():
    if schema_of(field.annotation) and section != "downlink":
        table(f"## `[{section}]`" + (" and `[downlink]`" if section == "uplink" else ""), schema_of(field.annotation))
        key, catalog = {
            "task": ("name", TASKS),
            "algorithm": ("name", ALGORITHMS),
            "uplink": ("codec", CODECS),
            "strategy": ("aggregate", AGGREGATORS),
            "faults": ("kind", ATTACKS),
            "clients": ("selection", SELECTIONS),
        }.get(section, ("", None))
        for name, kind in catalog.builtin.items() if catalog else []:
            where = ", under `[clients.selection_options]`" if catalog is SELECTIONS else ""
            table(f'### With `{key} = "{name}"`{where}', kind)
        if section == "task":
            table("### `[task.trees]`", TreesSettings)
table("## A site's `site.toml`", SiteSettings)
for name, schema in (("task.offer.NAME", Offered), ("connection", Connection), ("allow", Allowed), ("policy", Policy)):
    table(f"### `[{name}]`", schema)
table("## A study file", StudyFile)
table("### `[table]`", TableSettings)
