"""The manual's Python blocks run, page by page, on two ranks."""

import re

import pytest
from support import ROOT, run, write

PAGES = {
    page.name: source
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    if (source := "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)))
}


@pytest.mark.parametrize("page", PAGES)
def test_the_code_runs_without_a_warning(page, tmp_path):
    launcher = ["python"] if re.search(r"core\.(launch|testing)", PAGES[page]) else ["core", "run", "--devices", "2"]
    assert "Warning" not in run(*launcher, write(tmp_path / "page.py", PAGES[page]), cwd=tmp_path).stderr
