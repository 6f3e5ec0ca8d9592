"""Asserting on the code of an error or a warning, so that its sentence is free to improve."""

from contextlib import contextmanager

import pytest

import umbel


@contextmanager
def raises(code, *names, kind=umbel.UmbelError):
    """Expect an error with this code. `names` are the keys, files or values that its message must mention."""
    with pytest.raises(kind) as caught:
        yield caught
    assert caught.value.code == code, f"got the code {caught.value.code!r}: {caught.value}"
    assert [name for name in names if name not in str(caught.value)] == [], str(caught.value)


def logged(caplog, code):
    """Return the messages that were logged with `extra={"code": code}`."""
    return [record.getMessage() for record in caplog.records if getattr(record, "code", None) == code]
