"""Reading the commands that a page of the manual gives, so that a test runs them as a reader would."""

import re
import shlex

from .runs import ROOT


def commands_under(page, heading, places):
    """Return the first shell block under a heading. `places` maps the page's example paths to the test's own."""
    text = (ROOT / "docs" / page).read_text()
    block = re.search(rf"^#+ {re.escape(heading)}\n.*?^```sh\n(.*?)^```", text, re.DOTALL | re.MULTILINE)[1]
    return re.sub("|".join(map(re.escape, places)), lambda found: str(places[found[0]]), block) if places else block


def umbel_commands_under(page, heading, places):
    """Return the arguments of each `umbel` command in that block."""
    lines = [shlex.split(line, comments=True) for line in commands_under(page, heading, places).splitlines()]
    return [words[1:] for words in lines if words[:1] == ["umbel"]]
