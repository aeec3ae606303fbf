import re
import runpy

import pytest

from helpers import ROOT
from snakeclef.recipe import load_recipe

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_settings_reference_is_current():
    assert runpy.run_path(str(ROOT / "docs/settings_table.py"))["page"]() == (ROOT / "docs/recipes.md").read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_recipes_load(page, tmp_path):
    for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
        assert (page.parent / link).exists()
    for recipe in re.findall(r"```toml\n(.*?)```", page.read_text(), re.DOTALL):
        (tmp_path / "mine.toml").write_text(recipe)
        assert load_recipe(tmp_path / "mine.toml").members
