"""Writing the report of one run, or a page that compares several runs."""

from pathlib import Path

from umbel.api.arguments import PathLike, require_page_name
from umbel.common.errors import UsageError
from umbel.reports import compare, write_comparison, write_report
from umbel.server.folder import RunFolder


def report(*folders: PathLike, out: PathLike | None = None) -> Path:
    """Write the HTML report of one run, or a page that compares several runs, and return the page's path.

    Args:
        *folders: Run folders or `Result`s. A sweep's folder stands for all its runs.
        out: The HTML file. Default: report.html in the run's folder, or for several runs comparison.html.

    Example:
        page = umbel.report("runs/first", "runs/second", out="comparison.html")
    """
    paths = (each for folder in folders for each in _runs_of_sweep(Path(folder)) or [Path(folder)])
    runs = [RunFolder.open(path) for path in dict.fromkeys(path.resolve() for path in paths)]
    if not runs:
        raise UsageError("Name at least one run folder.", code="bad-arguments")
    path = Path(out or (runs[0].path / "report.html" if len(runs) == 1 else "comparison.html")).resolve()
    require_page_name(path)
    if len(runs) == 1:
        write_report(runs[0], runs[0].config(), runs[0].status(), path)
    else:
        write_comparison(compare(runs), path)
    return path


def _runs_of_sweep(folder: Path) -> list[Path]:
    """Return the run folders within a sweep's folder. Any other folder has none."""
    return sorted(path.parent for path in folder.glob("*/seed=*/config.toml"))
