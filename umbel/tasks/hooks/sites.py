"""The task hooks that say which settings a deployed site takes from its own `site.toml`, and not from the server."""

from collections.abc import Mapping
from typing import Any, ClassVar

from umbel.common.config.catalog import Plugin
from umbel.common.config.overrides import is_path_key
from umbel.tasks.splits.folds import Folds


class SiteHooks(Plugin):
    """Says which task settings (keys) a deployed site sets in its own `site.toml`, so that the server can't.

    Attributes:
        site_keys: Keys that a site takes from its own file and never from the server, as it does every path. If the
            experiment sets one, each site must set it too.
        machine_keys: Site keys that change no result, so a site may leave them unset although the experiment sets them.
        values_needing_consent: Keys with a value that can flatter a result. A site accepts that value from the server
            only if its own file has it too.
        pretrained_keys: Keys that name pretrained models, which a site's file must allow.
    """

    site_keys: ClassVar[frozenset[str]] = frozenset()
    machine_keys: ClassVar[frozenset[str]] = frozenset()
    values_needing_consent: ClassVar[Mapping[str, Any]] = {}
    pretrained_keys: ClassVar[frozenset[str]] = frozenset()

    _folds: Folds | None = None

    @property
    def site_folds(self) -> Folds | None:
        """A real site's secret assignment of its patients to ten folds, or None in a simulation.

        In `load`, `site_folds.tested(patient_ids, share)` marks the patients of the test split.
        """
        return self._folds

    def folded_test_share(self) -> float:
        """Return the share of a site's patients that `load` takes for testing through `site_folds.tested`.

        The site checks that it is a multiple of 0.1, since its patients are split only by ten fixed folds.
        """
        return 0.0

    @classmethod
    def own_keys(cls) -> frozenset[str]:
        """Return the task settings that a site takes from `site.toml`, not the server: `site_keys` and all paths."""
        return cls.site_keys | set(filter(cls.holds_path, cls.model_fields))

    @classmethod
    def pretrained_models(cls, options: Mapping[str, Any]) -> list[str]:
        """Return the pretrained models that the task would load, which a site's file must allow.

        Args:
            options: The task's keys.
        """
        models = (options.get(key, cls.model_fields[key].default) for key in sorted(cls.pretrained_keys))
        return [model for model in models if model is not None]

    @classmethod
    def holds_path(cls, key: str) -> bool:
        """Return whether a task setting holds a file's or folder's path, judged by its name and its type.

        Args:
            key: The name of one of the task's fields.
        """
        return is_path_key(key) or "Path" in str(cls.model_fields[key].annotation)

    def missing_declarations(self) -> str:
        """Return a message on what a site's `site.toml` lacks for this study, such as the columns it allows, or "".

        The site refuses the study while there is one. The server sees the text, so the hook must read no data.
        """
        return ""

    @classmethod
    def draft_declarations(cls, own: Mapping[str, Any], section: str) -> str:
        """Return suggested TOML for the settings that a site's `site.toml` lacks, which `umbel site --check` prints.

        Args:
            own: The task keys that the site's file already has.
            section: The name of the TOML table that holds those keys.
        """
        return ""

    def columns_read(self) -> list[str] | None:
        """Return the columns of a site's table that this study reads, for its operator to approve.

        None means that the site has declared no columns.
        """
        return None
