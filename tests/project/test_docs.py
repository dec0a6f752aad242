"""The manual's Python blocks run, page by page, on two ranks."""

import os
import re

import pytest
from support import ROOT, run, write

BLOCKS = {
    page.name: blocks
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    if (blocks := re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))
}
RECIPES = BLOCKS.pop("recipes.md")


def assert_runs(blocks, folder, *settings):
    source = "\n".join(blocks).replace("import timm", "import vision, timm")
    launcher = ["python"] if re.search(r"core\.(launch|testing)", source) else ["core", "run", "--devices", "2"]
    env = {"PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))}
    assert "Warning" not in run(*launcher, *settings, write(folder / "page.py", source), cwd=folder, env=env).stderr


@pytest.mark.parametrize("page", BLOCKS)
def test_the_code_runs_without_a_warning(page, tmp_path):
    assert_runs(BLOCKS[page], tmp_path)


@pytest.mark.parametrize("strategy", ["ddp", pytest.param("fsdp", marks=pytest.mark.slow)])
def test_the_recipes_run_without_a_warning(strategy, tmp_path):
    assert_runs([each for each in RECIPES if "core.launch" not in each], tmp_path, "--strategy", strategy)


@pytest.mark.parametrize("library", ["hydra", "optuna"])
@pytest.mark.slow
def test_the_recipes_that_launch_their_ranks(library, tmp_path):
    (recipe,) = (each for each in RECIPES if f"import {library}" in each)
    assert_runs([recipe], tmp_path)
