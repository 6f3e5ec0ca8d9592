"""The hooks with which a task tells Umbel what could weaken a guarantee of differential privacy."""

from collections.abc import Collection, Mapping
from typing import Any, ClassVar

from umbel.common.config.catalog import Plugin


class PrivacyHooks(Plugin):
    """Lets a task declare what differential privacy wouldn't cover: leaks through its settings, errors or timing.

    Attributes:
        keys_covered_by_leak: Keys that `resolved` fills in from the data and that `leak` already reports on. The run's
            privacy statement lists every other filled-in key as taken from the data.
        slow_loading_keys: Keys that multiply the time that `load` takes. A site with a fixed reply time must set them
            in its own file.
    """

    keys_covered_by_leak: ClassVar[frozenset[str]] = frozenset()
    slow_loading_keys: ClassVar[frozenset[str]] = frozenset()

    def why_examples_mix(self) -> str:
        """Return why one example's data would affect how another is processed, or "" if it wouldn't.

        Normalising by the data's own mean is such a case. Clipping then no longer bounds one example's influence, so
        Umbel refuses provider-level and example-level privacy, with this text as the error.
        """
        return ""

    @classmethod
    def leak(cls, options: Mapping[str, Any]) -> str:
        """Describe what the task's settings took from the data without privacy noise, such as a vocabulary, or "".

        The run's privacy statement quotes the text.

        Args:
            options: The task's resolved keys.
        """
        return ""

    @classmethod
    def loading_keys(cls, options: Mapping[str, Any]) -> Collection[str]:
        """Return the names of the task settings whose values can make `load` fail, such as a column's name.

        A site whose policy demands differential privacy must set these in its own `site.toml`. Otherwise a server could
        vary them, and learn about the data from which values fail.

        Args:
            options: The task's keys.
        """
        return ()

    def made_up_examples(self) -> Any:
        """Return a few invented examples that take as long to train on as any real example can, or None.

        A site with `policy.max_providers` times training on them, to check that it can always reply in a fixed time.
        They must not be taken from the data.
        """
        return None
