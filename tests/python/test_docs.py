"""Runs each page's Python examples in order, in one namespace.

An example that cannot run here follows the line `<!-- not run: the reason -->`.
"""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
EXAMPLE = re.compile(
    r"^(?P<excuse><!-- not run[^\n]*-->\n+)?```python\n(?P<code>.*?)^```", re.M | re.S
)
EVERY_PAGE = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
PAGES = [page for page in EVERY_PAGE if EXAMPLE.search(page.read_text(encoding="utf-8"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, namespace = page.read_text(encoding="utf-8"), {"__name__": "__main__"}
    for example in EXAMPLE.finditer(text):
        blank_lines = "\n" * text.count("\n", 0, example.start("code"))  # For the tracebacks.
        code = compile(blank_lines + example["code"], str(page), "exec")
        if not example["excuse"]:
            exec(code, namespace)


def test_no_example_is_missed():
    """Another spelling of the fence, or an indented one, would never be run."""
    for page in EVERY_PAGE:
        text = page.read_text(encoding="utf-8")
        assert len(re.findall(r"(?:```|~~~) *py", text, re.I)) == len(EXAMPLE.findall(text)), page
    assert ROOT / "docs/torch.md" in PAGES
