"""The rules that pick the sites of a synchronous round. Each built-in rule registers itself by its `name`."""

from umbel.common.config.catalog import Catalog
from umbel.common.config.schema import Config, OpenSection
from umbel.common.config.settings import parse
from umbel.strategies.selection.base import Selection, SelectionRound

__all__ = ["SELECTIONS", "Selection", "SelectionRound", "selection_of"]

SELECTIONS: Catalog[Selection] = Catalog(Selection, __name__, key="selection", modules=("rules",))


def selection_of(config: Config) -> Selection:
    """Return the rule that `clients.selection` names, with `clients.selection_options` as its settings."""
    clients = config.clients
    kind = SELECTIONS.find(OpenSection.model_validate({"selection": clients.selection}), section="clients")
    return parse(kind, clients.selection_options, section="clients.selection_options")
