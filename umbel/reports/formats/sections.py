"""A section of results, which a page, the model card and the terminal each show in their own way."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

Table = tuple[list[str], list[list[str]]]
_NAMED_SITES = 8


@dataclass(frozen=True)
class Section:
    """A table and its plots, with the sentences around them. All is plain text, apart from the plots.

    Attributes:
        title: The heading.
        lead: Sentences that say what the section shows, and which patients it covers.
        warnings: Sentences that the reader must not miss, such as that a site has declined.
        table: A header and rows. A row that belongs to the one above it begins with two spaces.
        notes: The table's footnotes.
        plots: SVG documents, by the names under which they download.
        file: The name under which the table downloads.
        csv: What downloads under that name, if it is not the table as it is shown.
    """

    title: str
    lead: Sequence[str] = ()
    warnings: Sequence[str] = ()
    table: Table | None = None
    notes: Sequence[str] = ()
    plots: Mapping[str, str] = field(default_factory=dict)
    file: str = ""
    csv: str = ""


def named_sites(sites: Sequence[str]) -> str:
    """Return the sites' names, or their number if they are many."""
    return ", ".join(sites) if len(sites) <= _NAMED_SITES else f"{len(sites)} sites"


def declined_sentences(declined: Mapping[str, str]) -> list[str]:
    """Return a sentence for each site that has declined a fit, from its name and its reason."""
    return [f"The site {site} declined, and is not in the fit: {reason}." for site, reason in declined.items()]
