"""Flower's internals stay inside umbel/transport/flower/, and the transport stays below the deployment."""

import ast
from pathlib import Path

import pytest

import umbel

PACKAGE = Path(umbel.__file__).parent
PUBLIC = {"flwr.app", "flwr.clientapp", "flwr.serverapp", "flwr.serverapp.strategy"}


def imports(source):
    """Yield the module and the name of each import, in functions too. The name is "" for `import module`."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from ((alias.name, "") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((node.module or "", alias.name) for alias in node.names)


def private_flower_imports(source):
    return [
        module
        for module, name in imports(source)
        if module.split(".")[0] == "flwr" and module not in PUBLIC and f"{module}.{name}" not in PUBLIC
    ]


@pytest.mark.parametrize(
    ("source", "found"),
    [
        ("from flwr.app import Message\nimport flwr.serverapp.strategy\nfrom flwr import clientapp", []),
        ("from flwr.common.constant import ErrorCode", ["flwr.common.constant"]),
        ("def later():\n    import flwr.app.message", ["flwr.app.message"]),
        ("from flwr import supercore", ["flwr"]),
    ],
)
def test_the_reader_tells_private_imports_from_public_ones(source, found):
    assert private_flower_imports(source) == found


def test_only_the_flower_package_imports_flowers_private_modules():
    found = {
        str(path.relative_to(PACKAGE)): modules
        for path in PACKAGE.rglob("*.py")
        if not path.is_relative_to(PACKAGE / "transport" / "flower")
        and (modules := private_flower_imports(path.read_text(encoding="utf-8")))
    }
    assert found == {}


def test_the_transport_imports_nothing_of_the_deployment():
    found = [
        (path.name, module)
        for path in (PACKAGE / "transport").rglob("*.py")
        for module, name in imports(path.read_text(encoding="utf-8"))
        if f"{module}.{name}".startswith("umbel.deployment")
    ]
    assert found == []
