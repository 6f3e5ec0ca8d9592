"""Print docs/api.md from the signatures and docstrings of the names in `umbel.__all__`. `make docs` saves it."""

import ast
import inspect
import re
import textwrap

import umbel
from umbel.common.config.catalog import Plugin

INTRODUCTION = """\
# Python API

This page describes every name in the package `umbel`. Each command has a function of the same name, and the classes
are for bringing your own task or method. `make docs` writes the page from the docstrings, which `help(umbel.NAME)`
shows too.

```python
import umbel

result = umbel.simulate("digits", overrides={"rounds": 5})
print(result.metrics[-1]["test_accuracy"])
model = result.model()  # a torch.nn.Module in evaluation mode
```

The signatures use these names for types:

| Type | What to give or expect |
|---|---|
| `Source` | An experiment: a recipe's name, a TOML file's path, or a mapping with its [keys](configuration.md) |
| `Overrides` | Settings to change, under dotted keys as `--set` has them, such as `{"train.lr": 0.1}` |
| `PathLike` | A string or a `pathlib.Path`. Where a run's folder is wanted, its `Result` will do |
| `OnRound` | A function that gets each round's metrics as a dict, and the number of rounds planned |
| `Tensors` | A dict from names to tensors |"""

CHANGED_CODE = """\
## If your task's code changes after training

`evaluate`, `predict`, `export` and `Result.model()` have your task build the model again, and load the run's
weights into it. An edit to the task could then change the results without any error, so these functions first check
the code:

1. The checkpoint has digests of the model's layers, and of your code that builds, feeds and scores the model. A
   comment or a new `predict` method doesn't change them. Umbel follows functions, classes and plain constants by
   their names, but not a helper that is imported within a function, or a value in a list, a dict or a tensor.
2. If the digests differ, Umbel computes the run's `test_*` metrics again on the run's own data. The edit is accepted
   if they are within 0.1% of what the run logged.
3. Otherwise, or if there is no such metric to compute, the call raises a `UsageError` with the code `changed-code`.
   Restore the code, or if the edit is meant, give `accept_changed_code=True` (`--accept-changed-code`).

A checkpoint without those digests, or from another version of Python or PyTorch, is checked by its metrics if the
task's file has changed, and gives a warning if it has none. A folder without `checkpoint/` is not checked, and nor
are real sites that score a model."""

# Each section's names, in the order in which a reader needs them. Any other public name goes beside those of its module
# or, failing that, under OTHERS.
OTHERS = "Real federations"
SECTIONS = {
    "Running an experiment": "simulate resume Result StopEarly init recipes partition",
    "Using a trained model": "evaluate predict export adapt report",
    "Comparing and planning": "study sweep compare stats privacy",
    OTHERS: "demo provision serve site submit status",
    "Tasks": "Task Data ScriptTask TableTask classification_metrics SyntheticShape",
    "Algorithms": "Algorithm LocalStep ClientRound ServerRound Part Phase",
    "Codecs and aggregators": "Codec LinearCodec Aggregator",
    "Queries": "Query QuerySite QueryServer",
    "Selection, attacks and observers": "Selection SelectionRound Attack AttackRound AttackEvaluation Observer "
    "ObservedRound",
    "Errors": "UmbelError UsageError RunError WireError",
}
LEADS = {
    "Tasks": "A task is your model, your data and your loss.",
    "Algorithms": "An algorithm sees the model's shared weights, an update and a gradient each as one flat vector. "
    "[Your own algorithm](own-algorithm.md) is the guide.",
    "Codecs and aggregators": "A codec compresses an update, and an aggregator combines a round's updates. An update "
    "is one flat vector. A codec's `context.layout.size` is that vector's length, and `context.generator` gives seeded "
    "random numbers. Its `reader` has `take(size)` for bytes, `unpack(format)` as in `struct`, and "
    "`tensor(count, dtype)`. [Your own codec](own-codec.md) is the guide.",
    "Queries": "A query replaces training with a computation of your own. [Your own query](own-query.md) is the guide.",
    "Errors": "Each error has a `code`, such as `unsound-combination`, which stays the same when its wording changes. "
    "Test for the code.",
}
LISTS = {"Args": "Arguments", "Attributes": "Attributes", "Raises": "Raises"}
BLOCK = re.compile(r"^(\S.*):\n\n?((?:    .*\n|\n+(?=    ))+)", re.MULTILINE)  # a line with a colon, and indented ones
WIDTH = 100


def sections():
    """Return each section's public names, with every name of `umbel.__all__` in one of them."""
    found = {title: names.split() for title, names in SECTIONS.items()}
    homes = {getattr(umbel, name).__module__: title for title, names in found.items() for name in names}
    for name in sorted(set(umbel.__all__).difference(*found.values())):
        found[homes.get(getattr(umbel, name).__module__, OTHERS)].append(name)
    return found


def markdown(docstring):
    """Turn a docstring's lists of arguments into bullets, its other indented blocks into code, and pages into links."""

    def block(match):
        title, body = match[1], textwrap.dedent(match[2]).strip()
        if title not in LISTS:
            return f"{title}:\n\n```python\n{body}\n```\n"
        items = (" ".join(item.split()).partition(": ") for item in re.split(r"\n(?=\S)", body))
        return f"{LISTS[title]}:\n\n" + "".join(f"- `{name}`: {text}\n" for name, _, text in items)

    text = BLOCK.sub(block, inspect.cleandoc(docstring) + "\n").strip()
    return re.sub(r"\bdocs/([\w-]+\.md)", r"[\1](\1)", text)


def signature(name, function):
    """Return a function's signature as its source has it, with a line for each argument if it is long."""
    (node,) = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    arguments = re.sub(r"^(self|cls)\b(, )?", "", ast.unparse(node.args))
    arguments = re.sub(r"(?<=\S)=", " = ", arguments)
    arguments = re.sub(r": '(.*?)'", r": \1", arguments).replace("'", '"')  # a type may be in quotes
    returns = f" -> {ast.unparse(node.returns)}".replace("'", "") if node.returns else ""
    if len(name + arguments + returns) > WIDTH:
        arguments = "".join(f"\n    {each}," for each in re.split(r", (?=\*|\w+: )", arguments)) + "\n"
    return f"```python\n{name}({arguments}){returns}\n```"


def members(kind):
    """Yield the names of a class's documented methods and properties, but for those that a public base class has."""
    inherited = {name for base in kind.__mro__[1:] if is_public(base) for name in dir(base)} | set(dir(Plugin))
    owners = [owner for owner in kind.__mro__ if owner.__module__.startswith("umbel.")]
    for name in dict.fromkeys(name for owner in owners for name in vars(owner)):
        member = inspect.getattr_static(kind, name)
        is_member = inspect.isroutine(member) or isinstance(member, property)
        if is_member and not name.startswith("_") and name not in inherited and inspect.getdoc(getattr(kind, name)):
            yield name


def class_text(kind):
    """Return a class's docstring, with the attributes that its bases list, if those are not public themselves."""
    bases = [base for base in kind.__bases__ if base.__module__.startswith("umbel.") and not is_public(base)]
    blocks = (block for base in bases for block in BLOCK.findall(inspect.cleandoc(base.__doc__ or "") + "\n"))
    inherited = "".join(body for title, body in blocks if title == "Attributes")
    text = f"\n{inspect.cleandoc(kind.__doc__)}\n"
    return BLOCK.sub(lambda block: block[0] + inherited if block[1] == "Attributes" else block[0], text)


def is_public(kind):
    return kind.__name__ in umbel.__all__ and getattr(umbel, kind.__name__) is kind


def entry(name):
    """Yield the paragraphs of one public name."""
    value = getattr(umbel, name)
    yield f"### `umbel.{name}`"
    if not isinstance(value, type):
        yield signature(f"umbel.{name}", value)
        yield markdown(value.__doc__)
        return
    if bases := [f"`umbel.{base.__name__}`" for base in value.__bases__ if is_public(base)]:
        yield f"A subclass of {' and '.join(bases)}."
    yield markdown(class_text(value))
    for own in members(value):
        member = getattr(value, own)
        yield f"#### `{name}.{own}`"
        if callable(member):
            yield signature(own, member)
        yield markdown(f"\n{inspect.getdoc(member)}")


def page():
    """Yield the paragraphs of the whole page."""
    yield INTRODUCTION
    contents = ["| Section | Names |", "|---|---|"]
    for title, names in sections().items():
        contents.append(f"| {title} | {', '.join(f'[`{name}`](#{anchor(name)})' for name in names)} |")
    yield "\n".join(contents)
    for title, names in sections().items():
        yield f"## {title}"
        if title in LEADS:
            yield LEADS[title]
        for name in names:
            yield from entry(name)
    yield CHANGED_CODE


def anchor(name):
    return f"umbel{name.lower()}"


if __name__ == "__main__":
    print(*page(), sep="\n\n")
