"""Writing an HTML page from its template."""

from pathlib import Path

from umbel.common.storage.files import write_atomic
from umbel.reports.formats.rendering import template


def write_template(path: Path, name: str, **values: object) -> None:
    """Write the page of the template `name`. The page can neither run scripts nor fetch files."""
    write_atomic(path, template(name).render(values).encode(errors="replace"))
