"""docs/api.md promises that each error has a code."""

import ast

from tests.support.runs import ROOT

WITHOUT_DEFAULT_CODE = {"UmbelError", "UsageError", "Unsupported", "RunError", "Outage", "SiteCrash"}


def test_every_error_is_raised_with_a_code():
    calls = [
        (f"{path.relative_to(ROOT)}:{node.lineno}", [each.arg for each in node.keywords])
        for path in (ROOT / "umbel").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call) and ast.unparse(node.func) in WITHOUT_DEFAULT_CODE
    ]
    assert len(calls) > 400
    assert [place for place, keywords in calls if "code" not in keywords] == []
