"""Optional libraries that don't work in every environment that Umbel installs in."""

import pytest

import umbel
from umbel.common.config.extras import require_datasets


def usable_datasets():
    """Return Hugging Face's `datasets`, or skip the test where Umbel refuses the installed version."""
    try:
        return require_datasets()
    except umbel.UsageError as error:
        if error.code != "unusable-library":
            raise
        pytest.skip(str(error))
