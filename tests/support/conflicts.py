"""Asserting on the rules of combination that a run's settings break."""

from contextlib import contextmanager

from tests.support.errors import raises


@contextmanager
def conflict(code, *names):
    """Expect a refusal in which the rule `code` is among the conflicts, and mentions each of `names`."""
    with raises("unsound-combination") as caught:
        yield
    found = [str(each) for each in caught.value.conflicts if each.code == code]
    assert any(all(name in text for name in names) for text in found), str(caught.value)
