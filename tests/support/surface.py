"""All that a program can depend on: public names, signatures, flags and keys."""

import dataclasses
import inspect
import typing

import pydantic
import typer

import umbel
from umbel.algorithms import ALGORITHMS
from umbel.attacks import ATTACKS
from umbel.cli.main import app
from umbel.client.settings import SiteSettings
from umbel.common.codecs import CODECS
from umbel.common.config.schema import Config
from umbel.strategies.aggregators import AGGREGATORS
from umbel.strategies.selection import SELECTIONS
from umbel.tasks import TASKS, docvqa


def parameters(function):
    return [
        {
            "name": each.name,
            "kind": each.kind.name,
            "default": None if each.default is each.empty else repr(each.default),
        }
        for each in inspect.signature(function).parameters.values()
    ]


def functions():
    """The parameters of every public function, method and constructor. Any other member has none."""
    found = {"tasks.docvqa.load": parameters(docvqa.load)}
    for name in umbel.__all__:
        value = getattr(umbel, name)
        found[name] = parameters(value) if inspect.isfunction(value) or dataclasses.is_dataclass(value) else None
        if isinstance(value, type):
            for member in sorted(set(dir(value)) - set(dir(pydantic.BaseModel)) - set(dir(Exception))):
                if not member.startswith("_"):
                    method = getattr(value, member)
                    found[f"{name}.{member}"] = (
                        parameters(method) if inspect.isroutine(method) and callable(method) else None
                    )
    return found


def commands():
    """The arguments of each command in order, and its flags with their defaults."""
    group = typer.main.get_command(app)
    return {
        name: {
            "arguments": [each.required for each in command.params if each.param_type_name == "argument"],
            "flags": {
                flag: "required" if each.required else str(each.default)
                for each in command.params
                if each.param_type_name == "option"
                for flag in each.opts
            },
        }
        for name, command in {"": group, **group.commands}.items()
    }


def fields():
    """The pydantic field behind each key of an experiment, a site's file and a built-in stage."""
    schemas = {"experiment": Config, "site": SiteSettings}
    catalogs = {"task": TASKS, "codec": CODECS, "aggregator": AGGREGATORS, "algorithm": ALGORITHMS}
    for kind, catalog in (catalogs | {"attack": ATTACKS, "selection": SELECTIONS}).items():
        schemas |= {f"{kind}:{name}": schema for name, schema in catalog.builtin.items()}
    return {key: field for name, schema in schemas.items() for key, field in _fields(schema, name)}


def keys():
    found = {
        key: {
            "default": "required" if field.is_required() else repr(field.default),
            "values": _values(field.annotation),
        }
        for key, field in fields().items()
    }
    found["experiment.faults.kind"]["values"] = list(ATTACKS.builtin)  # the key also takes a user's class
    return found


def surface():
    return {"functions": functions(), "commands": commands(), "keys": keys(), "recipes": sorted(umbel.recipes())}


def _fields(schema, prefix):
    for name, field in schema.model_fields.items():
        kinds = (field.annotation, *typing.get_args(field.annotation))
        if sections := [kind for kind in kinds if isinstance(kind, type) and issubclass(kind, pydantic.BaseModel)]:
            yield from _fields(sections[0], f"{prefix}.{name}")
        else:
            yield f"{prefix}.{name}", field


def _values(annotation):
    if typing.get_origin(annotation) is typing.Literal:
        return list(typing.get_args(annotation))
    return [value for inner in typing.get_args(annotation) for value in _values(inner)]
