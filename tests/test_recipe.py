import pytest

from snakeclef.errors import InputError
from snakeclef.recipe import built_in_names, load_recipe, recipe_path
from snakeclef.stages import opening
from snakeclef.tables.snakeclef import TRAIN


@pytest.mark.parametrize("name", built_in_names())
def test_built_in_recipes_name_real_backbones(name):
    import timm

    for model in load_recipe(recipe_path(name)).models.values():
        assert timm.is_model(model.backbone)
        assert not model.pretrained or model.backbone in timm.list_pretrained()


def test_paper_is_the_papers():
    members = load_recipe(recipe_path("paper")).models.values()
    found = [
        (m.size, m.epochs, m.layer_decay, round(m.warmup * m.epochs, 9), len(m.view_names), m.folds) for m in members
    ]
    assert found == [(384, 50, 0.75, 5, 10, ()), (432, 50, 0.75, 5, 10, ()), (392, 45, 0.8, 5, 10, ())]


def test_overrides_come_last():
    overrides = [
        "members.*.epochs=3",
        "members.vit-l-384.epochs=4",
        "priors.fields=[code, country]",
        "priors.kind=smoothed",
    ]
    recipe = load_recipe(recipe_path("paper"), overrides)
    assert [model.epochs for model in recipe.models.values()] == [4, 3, 3]
    assert (recipe.priors.fields, recipe.priors.kind) == (("code", "country"), "smoothed")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("members.toy.epoch=3", "unknown key members.toy.epoch. Did you mean epochs"),
        ("prior.kind=masks", "Did you mean priors"),
        ("priors.feilds=[]", "Did you mean fields"),
        ("epochs=3", r"members\.\*\.epochs"),
        ("members.toi.epochs=3", "backbone is missing. Did you mean toy"),
        ("members.toy.epochs=0", "members.toy.epochs = 0: .*greater than or equal to 1"),
        ("members.toy.views=tencrop", "members.toy.views = 'tencrop'.*ten-crop"),
        ("members.toy.frozen=true", "members.toy: a frozen member needs"),
        ("members.toy.epochs.x=1", "no settings below"),
        ("epochs", "KEY=VALUE"),
    ],
)
def test_a_bad_setting_is_explained(override, message):
    with pytest.raises(InputError, match=message):
        load_recipe(recipe_path("debug"), [override])


def test_a_path_in_a_recipe_is_relative_to_it(tmp_path):
    (tmp_path / "mine.toml").write_text('[members.mate]\nscores = "theirs.parquet"')
    assert load_recipe(tmp_path / "mine.toml").members["mate"].scores == tmp_path / "theirs.parquet"


def test_the_default_recipe_follows_data_and_hardware(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(opening, "visible_gpus", lambda: 0)
    (tmp_path / "data").mkdir()
    (tmp_path / "data/.gitkeep").touch()
    assert opening.default_recipe(None) == "demo"
    (tmp_path / "data/something.zip").touch()
    assert opening.default_recipe(None) == "laptop"
    monkeypatch.setattr(opening, "visible_gpus", lambda: 1)
    assert opening.default_recipe(None) == "one-gpu"
    (tmp_path / "data" / TRAIN).write_text("row\n" * 270_252)
    assert opening.default_recipe(None) == "paper"
