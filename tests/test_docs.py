import re
import runpy
import shlex
import shutil
import tomllib

import pytest

from helpers import ROOT, TINY_RECIPE
from snakeclef.cli import main
from snakeclef.config.loading import load_recipe
from snakeclef.runtime import context
from snakeclef.tables.layouts.snakeclef import TEST_2024

BLOCKS = re.compile(r"```(bash|python)\n(.*?)```", re.DOTALL)
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def anchors(page):
    """Of its headings, as GitHub makes them."""
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_settings_reference_is_current():
    assert runpy.run_path(str(ROOT / "docs/settings_table.py"))["page"]() == (ROOT / "docs/recipes.md").read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_recipes_load(page, tmp_path):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"
    for recipe in re.findall(r"```toml\n(.*?)```", page.read_text(), re.DOTALL):
        (tmp_path / "mine.toml").write_text(recipe)
        assert load_recipe(tmp_path / "mine.toml").members


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCKS.search(page.read_text())], ids=lambda page: page.name
)
def test_the_commands_that_a_page_shows(page, project, monkeypatch):
    """In a folder that has the files they name. Every built-in recipe stands for a toy."""
    monkeypatch.chdir(project.folder)
    (toy := project.folder / "laptop.toml").write_text(TINY_RECIPE.replace("members.tiny", "members.small"))
    monkeypatch.setattr(context, "recipe_path", lambda _: toy)
    for folder in ("new-photos", "test-photos"):
        shutil.copytree(project.photo("test", 0).parent, folder)
    shutil.copytree(project.photo("train", 0).parents[1], "my-photos")
    for row, name in enumerate(["head.jpg", "body.jpg"]):
        shutil.copy(project.photo("test", row), name)
    project.table("test")[["observation_id", "file_path"]].to_csv(
        TEST_2024, header=["observation_id", "filename"], index=False
    )

    for language, block in BLOCKS.findall(page.read_text()):
        if language == "python":
            exec(block, {})
        for line in block.splitlines() if language == "bash" else ():
            words = shlex.split(line.replace("bash run_all.sh", "snakeclef run"), comments=True)
            if words != ["bash", "run_tests.sh"]:
                assert words[0] == "snakeclef"
                assert main(words[1:]) == 0, line


def test_the_package_has_the_changelogs_version_and_all_its_files():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    version = re.search(r"^## (\d.*)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[1]
    assert settings["project"]["version"] == version
    assert f"snakeclef_lite-{version}-" in (ROOT / "README.md").read_text()

    package, patterns = ROOT / "pipeline/snakeclef", settings["tool"]["setuptools"]["package-data"]["snakeclef"]
    files = {path for path in package.rglob("*.*") if path.suffix not in (".py", ".pyc") and path.name[0] != "."}
    assert files <= {path for pattern in patterns for path in package.glob(pattern)}
