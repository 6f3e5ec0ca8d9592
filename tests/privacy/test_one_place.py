"""Only privacy/, compatibility/ and assembly.py may know which kind of privacy a run has, or whether it has masks.

Any read counts, since a value that is stored can be branched on later. Putting a name into a message is no read.
"""

import ast
import re
from collections import defaultdict
from pathlib import Path

import pytest

import umbel
from umbel.privacy.base import Privacy
from umbel.privacy.secure_sum.mode import InTheClear
from umbel.privacy.units import KINDS

PACKAGE = Path(umbel.__file__).parent
HOMES = ("privacy", "compatibility", "assembly.py")

FLAGS = set(Privacy.__annotations__)
# The attributes that tell the kind, by the name of the object that has them. `on` is `unit != "none"`.
SWITCHES = {"privacy": FLAGS | {"noise", "on"}, "secure_aggregation": {"enabled"}}
DOTTED = {f"{section}.{key}" for section, keys in SWITCHES.items() for key in keys}
SWITCHES |= dict.fromkeys(("privacy_of", "Privacy", "PrivacyConfig"), SWITCHES["privacy"])
SWITCHES["SecureAggregationConfig"] = SWITCHES["secure_aggregation"]
CLASSES = {base.__name__ for kind in KINDS.values() for base in kind.__mro__ if Privacy in base.__mro__[1:]}
CLASSES |= {"KINDS", InTheClear.__name__, *(kind.__name__ for kind in InTheClear.__subclasses__())}
NOISES = {noise for _, noise in KINDS}


def lookup(node):
    """Return the owner and the key of `owner.key`, `owner["key"]`, `owner.get("key")` or `getattr(owner, "key")`."""
    match node:
        case ast.Attribute(value=owner, attr=key) | ast.Subscript(value=owner, slice=ast.Constant(value=key)):
            return owner, key
        case ast.Call(func=ast.Attribute(value=owner, attr="get"), args=[ast.Constant(value=key), *_]):
            return owner, key
        case ast.Call(func=ast.Name(id="getattr" | "hasattr"), args=[owner, ast.Constant(value=key), *_]):
            return owner, key
    return None, None


def name_in(node):
    """Return the last name in an expression, without leading underscores. That of a call is the function's."""
    name = lookup(node)[1] or getattr(node, "id", None) or getattr(node, "arg", "")
    if not name and isinstance(node, ast.Call | ast.NamedExpr):
        return name_in(node.func if isinstance(node, ast.Call) else node.value)
    return str(name).lstrip("_")


def bindings(tree):
    """Yield each name that a module binds, with the name of the value or the type that it is bound to."""
    for node in ast.walk(tree):
        if hint := getattr(node, "annotation", None):
            for word in re.findall(r"\w+", ast.unparse(hint)):
                yield name_in(getattr(node, "target", node)), word
        match node:
            case ast.ClassDef(name=name):
                yield "self", name
            case ast.Assign(targets=[ast.Tuple(elts=targets)], value=ast.Tuple(elts=values)):
                yield from zip(map(name_in, targets), map(name_in, values), strict=False)
            case ast.Assign(targets=targets, value=value):
                yield from ((name_in(target), name_in(value)) for target in targets)
            case ast.NamedExpr(target=target, value=value) | ast.AnnAssign(target=target, value=value):
                yield name_in(target), name_in(value)


def switches(tree):
    """Return `SWITCHES`, with all the other names under which the module holds the same objects."""
    known = defaultdict(set, SWITCHES)
    pairs = [(name, origin) for name, origin in bindings(tree) if name]
    while new := [(name, origin) for name, origin in pairs if not known[origin] <= known[name]]:
        for name, origin in new:
            known[name] = known[name] | known[origin]
    return known


def violations(source):
    """Return the numbers of the lines of `source` that find out the kind of privacy, or whether sums are masked."""
    tree = ast.parse(source)
    held = switches(tree)
    in_messages = {node.value for node in ast.walk(tree) if isinstance(node, ast.FormattedValue)}

    def is_violation(node):
        owner, key = lookup(node)
        is_read = owner is not None and node not in in_messages and not isinstance(getattr(node, "ctx", 0), ast.Store)
        # Other things have a `unit` too, such as a site's policy. No other thing has the other flags.
        if is_read and key in (FLAGS - {"unit"}) | DOTTED | held[name_in(owner)]:
            return True
        match node:
            case ast.Call(func=ast.Name(id="isinstance" | "type"), args=[subject, *_]):
                return "unit" in held[name_in(subject)]
            case ast.MatchClass(kwd_attrs=keys, cls=kind):
                return bool(set(keys) & held[name_in(kind)])
            case ast.Compare() | ast.MatchValue():
                return any(each.value in DOTTED | NOISES for each in ast.walk(node) if isinstance(each, ast.Constant))
            case ast.alias(name=name) | ast.Name(id=name) | ast.Attribute(attr=name):
                return name in CLASSES
        return False

    return sorted({node.lineno for node in ast.walk(tree) if is_violation(node)})


def found_in(package):
    paths = [path for path in sorted(package.rglob("*.py")) if path.relative_to(package).parts[0] not in HOMES]
    assert paths
    return [f"{path.relative_to(package)}:{line}" for path in paths for line in violations(path.read_text())]


def test_no_other_module_asks_which_privacy_a_run_has_or_whether_it_has_masks():
    assert found_in(PACKAGE) == []


def test_every_class_variable_of_the_base_class_is_a_flag():
    values = {name for name, value in vars(Privacy).items() if isinstance(value, bool | str | frozenset)}
    assert {"noise_at_site"} < {name for name in values if not name.startswith("_")} <= FLAGS


@pytest.mark.parametrize(
    "planted",
    [
        *(f"if context.privacy.{flag}: pass" for flag in sorted(FLAGS)),
        "hidden = anything.noises_steps",
        "x = 1 if plan.privacy.noise == other else 2",
        "while self._config.privacy.on: pass",
        "if config.secure_aggregation.enabled: pass",
        "section = config.secure_aggregation; also = section; masked = also.enabled",
        "self._kind, n = privacy_of(plan), 1; x = {'a': 1}[self._kind.unit]",
        "if (kind := context.privacy).unit != wanted: pass",
        "def f(kind: 'Privacy | None'): return kind.unit",
        "x = privacy_of(plan).unit",
        "x = getattr(privacy, 'adds_noise')",
        "x = table['privacy']['unit']",
        "x = table.get('secure_aggregation', {}).get('enabled')",
        "x = overrides.get('privacy.unit')",
        "if key == 'secure_aggregation.enabled' and value: pass",
        "if noise in ('correlated', 'other'): pass",
        "x = f'{1 if privacy.unit else 2}'",
        "if isinstance(context.privacy, kind): pass",
        "if isinstance(x, units.ExamplePrivacy): pass",
        "from umbel.privacy.units.distributed import DistributedPrivacy as Other",
        "x = isinstance(sum_mode(config), Masked)",
        "match section:\n case PrivacyConfig(unit='none'): pass",
        "class PrivacyConfig:\n def check(self): return self.unit\nclass SecureAggregationConfig: pass",
    ],
)
def test_a_planted_violation_is_found_everywhere_but_in_its_homes(planted, tmp_path):
    for name in ("client/privacy/work.py", "privacy/units/new.py", "compatibility/rules.py", "assembly.py"):
        (path := tmp_path / "planted" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(planted)
    assert [each.partition(":")[0] for each in found_in(tmp_path / "planted")] == ["client/privacy/work.py"]


@pytest.mark.parametrize(
    "sound",
    [
        "if context.privacy.lets_leave('loss'): pass",
        "message = f'one {context.privacy.unit}'",
        "if policy.unit is None or policy.secure_aggregation: pass",
        "overrides = {'secure_aggregation.enabled': True}",
        "limit = plan.privacy.epsilon",
    ],
)
def test_methods_messages_and_a_sites_own_policy_are_no_violation(sound):
    assert violations(sound) == []
