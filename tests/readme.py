"""The README's snippets, so that tests run what users copy."""

import re
from pathlib import Path


def snippet(title):
    text = (Path(__file__).parents[1] / "README.md").read_text()
    return re.search(rf"^\*\*{title}\*\*.*\n\n```\w+\n([^`]*)```", text, re.MULTILINE)[1]
