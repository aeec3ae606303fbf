"""What `identify` takes besides paths: photos in memory, and a checklist."""

import io
import json
import re
import shutil
import tempfile
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import ExifTags, Image

import snakeclef
from helpers import TINY_RECIPE, Project, as_2023, photos, read_text_table
from snakeclef.cli import main
from snakeclef.deploy.identify import Identifier, PostProcessor
from snakeclef.deploy.photo_files import as_files
from snakeclef.errors import InputError
from snakeclef.scoring.priors import Prior
from snakeclef.scoring.ranges import Ranges
from snakeclef.tables import grid
from snakeclef.tables.checklist import read_checklist
from snakeclef.tables.layouts.snakeclef import TEST_2023
from snakeclef.tables.sightings import PLACE

WHERE_AND_WHEN = {
    ExifTags.IFD.GPSInfo: {ExifTags.GPS.GPSLatitude: (10, 30, 0)},
    ExifTags.IFD.Exif: {ExifTags.Base.DateTimeOriginal: "2021:07:14 09:30:00"},
}
SPECIES = pd.DataFrame(
    {"class_id": list("01234"), "name": ["Natrix natrix", "Vipera berus", "Naja naja", "012.Kirtlands_Snake", "Boa"]}
)


def export_toy(download, folder, rename=str):
    """In `folder`: data in 2023's layout, whose classes 0 and 15 are venomous, and `model`."""
    project = Project(folder, None)
    shutil.copytree(download, project.data)
    train = project.table("train")
    train.assign(binomial_name=train["binomial_name"].map(rename)).to_csv(project.table_path("train"), index=False)
    as_2023(project)
    (folder / "tiny.toml").write_text(TINY_RECIPE)
    snakeclef.run(project.data, folder / "tiny.toml", folder / "out", export=folder / "model")
    return folder


@pytest.fixture(scope="module")
def toy(download, tmp_path_factory):
    return export_toy(download, tmp_path_factory.mktemp("toy"))


def assert_same(one, other):
    pd.testing.assert_frame_equal(one, other, check_exact=True)
    assert one.attrs == other.attrs


def test_a_photo_in_memory_gives_what_its_file_gives(toy, tmp_path, monkeypatch):
    model, path = snakeclef.load(toy / "model"), tmp_path / "turned.jpg"
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.open(min(toy.glob("data/pubtest/*"))).resize((60, 44)).save(path, exif=exif)
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    loaded, expected = Image.open(path).convert("RGB"), model.identify(path)
    pixels = np.rot90(np.asarray(loaded), -1)
    with path.open("rb") as file, tempfile.SpooledTemporaryFile() as upload:
        upload.write(path.read_bytes())
        for photo in (
            path.read_bytes(), io.BytesIO(path.read_bytes()), file, Image.open(path), loaded, pixels, pixels / 255,
            pixels.astype(np.float32), pixels.astype(int), pixels.astype(np.uint16) * 257,
            np.dstack([pixels, np.full(pixels.shape[:2], 255, np.uint8)]),
            torch.tensor(pixels.transpose(2, 0, 1) / 255), [pixels, pixels], upload,
        ):  # fmt: skip
            assert_same(model.identify(photo), expected)
    assert loaded.size == (60, 44)
    assert not model.identify(np.asarray(loaded)).equals(expected)
    assert not list(scratch.glob("snakeclef*"))

    Image.fromarray(pixels[..., 0]).save(grey := tmp_path / "grey.png")
    assert_same(model.identify(pixels[..., 0], path), model.identify(grey, path))
    (edited := Image.open(path)).paste("red", (0, 0, 30, 30))
    assert not model.identify(edited).equals(expected)
    loaded.resize((900, 600)).save(path)  # It is decoded at a reduced size.
    assert_same(model.identify(Image.open(path)), model.identify(path))


def test_a_loaded_image_keeps_its_place_and_time():
    (photo := Image.new("RGB", (9, 6))).getexif().update({ExifTags.Base.Orientation: 6} | WHERE_AND_WHEN)
    photo.save(jpeg := io.BytesIO(), "JPEG", exif=photo.getexif())
    (loaded := Image.open(jpeg)).load()
    with as_files([loaded]) as (path,), Image.open(path) as stored:
        assert (stored.size, ExifTags.Base.Orientation in stored.getexif()) == ((6, 9), False)
        assert {part: stored.getexif().get_ifd(part) for part in WHERE_AND_WHEN} == WHERE_AND_WHEN


def test_what_is_no_photo_is_refused(toy):
    model, pixels = snakeclef.load(toy / "model"), np.random.default_rng(0).random((20, 30, 3))
    with Image.open(min(toy.glob("data/pubtest/*"))) as closed:
        pass
    for photo, message in (
        (b"words", "Photo 1 is unreadable: not a photo"), (closed, "closed"), (pixels[None], r"shape \(1, 20, 30, 3\)"),
        (pixels[..., :2], "shape"), (pixels[:0], "shape"), (4 * pixels - 2, "normalisation"), (pixels * np.nan, "nan"),
        (pixels > 0.5, "bool"), ((1023 * pixels).astype(np.uint16), "from 0 to 255"), (7, "Save the int"),
        (io.StringIO("words"), "opened as text"),
    ):  # fmt: skip
        with pytest.raises(InputError, match=message):
            model.identify(photo)


@pytest.mark.parametrize(
    "text",
    [
        "Vipera berus\nNaja naja",
        "\ufeffSnakes of the reserve\r\n\r\n  VIPERA  BERUS \r\nnaja_naja\r\n# Natrix natrix\r\nBoa constrictor\r\n",
        "1. Vipera berus (Linnaeus, 1758)\n2. Naja naja karachiensis\n",
        "Vipera berus_Adder\nIndian cobra (Naja naja)\n",
        "Vipera berus, Naja naja\n",
        "1\n2\n",
        "class_id,count\n1.0,3\n2.0,4\n",
        'note,species\n"zigzag,\n""shy""",Vipera berus\n60" long,Naja naja\n',
        "3,Adder,Vipera berus\n4,Cobra,Naja naja\n",
        "Species\n\nNo.;Name;Scientific Name;Looks like\n0;Adder;Vipera berus;Natrix natrix\n3;Cobra;Naja naja;\n",
        "species\tpresent\nVipera berus\tx\nNatrix natrix\tno\nBoa\t\nNaja naja\tTRUE\n",
    ],
)
def test_a_checklist_as_people_save_it(tmp_path, text):
    (path := tmp_path / "list.csv").write_text(text, "utf-8")
    assert read_checklist(path, SPECIES).tolist() == [False, True, True, False, False]


def test_a_checklist_says_what_the_model_lacks(tmp_path, capsys):
    (path := tmp_path / "list.txt").write_text("species\nKirtland's snake\nVipera aspis\n")
    assert read_checklist(path, SPECIES).tolist() == [False, False, False, True, False]
    assert "1 entries that the model cannot name: Vipera aspis." in capsys.readouterr().err
    path.write_text("Vipera aspis\n")
    for file, message in ((path, "none of the model's species"), (tmp_path / "a.xlsx", "as CSV"), (tmp_path, "Cannot")):
        with pytest.raises(InputError, match=message):
            read_checklist(file, SPECIES)


def test_a_checklist_raises_no_probability_and_hides_no_venom(toy):
    model = snakeclef.load(toy / "model")
    for calibration in model.bundle.description["calibrations"]:  # so that every prediction is sure
        calibration["sure_from"] = 1e-9
    model.bundle.description["open_set"]["thresholds"] |= {"least_score": -np.inf, "least_cosine": -1}
    photo = min(toy.glob("data/pubtest/*"))
    whole = model.identify(photo)
    assert whole.attrs["sure"]

    others = whole[1:][~whole["class_id"][1:].isin(["0", "15"])].reset_index(drop=True)
    limited = model.identify(photo, species=others["name"])
    pd.testing.assert_frame_equal(limited, others)
    assert not limited.attrs["sure"]
    assert limited.attrs["medically_important"] == whole.attrs["medically_important"]
    assert limited.attrs["unlisted_probability"] == pytest.approx(1 - others["probability"].sum(), abs=1e-5)
    assert limited.attrs["genus_probability"] <= others["probability"].sum() + 1e-5
    assert model.identify(photo, species=whole["class_id"][:1]).attrs["sure"]
    assert_same(model.identify(photo), whole)

    whole = model.identify(toy / "data" / TEST_2023)
    kept = whole["name"] != whole["name"][0]
    limited = model.identify(toy / "data" / TEST_2023, species=set(model.bundle.species["name"]) - {whole["name"][0]})
    assert whole["name"][0] not in limited["name"].tolist()
    assert limited["sure"].tolist() == kept.tolist()
    pd.testing.assert_frame_equal(limited[kept][whole.columns[:4]], whole[kept][whole.columns[:4]])
    assert limited["medically_important"].tolist() == whole["medically_important"].tolist()


def test_a_checklist_on_the_command_line(toy, tmp_path, capsys):
    model, photo = snakeclef.load(toy / "model"), min(toy.glob("data/pubtest/*"))
    last = model.identify(photo).iloc[-1]
    (tmp_path / "list.txt").write_text(last["name"])
    command = ["identify", str(toy / "model"), "--species", str(tmp_path / "list.txt")]
    assert main([*command, str(photo), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["candidates"] == [last.to_dict()]
    assert main([*command, str(photo)]) == 0
    assert "not on the checklist" in capsys.readouterr().out

    sample = pd.DataFrame(0.5, pd.Index([photo.name], name="file_path"), model.bundle.classes)
    sample.to_csv(tmp_path / "sample.csv")
    flags = ["--sample", str(tmp_path / "sample.csv"), "--out", str(tmp_path / "out.csv")]
    assert main([*command, str(photo.parent), *flags]) == 0
    written = pd.read_csv(tmp_path / "out.csv", index_col=0).iloc[0]
    assert written.tolist() == (model.bundle.classes == last["class_id"]).tolist()

    classes = model.bundle.classes
    (tmp_path / "sample.csv").write_text(f"file_path,labels\n{photo.name},{' '.join(classes[:4])}\n")
    (tmp_path / "list.txt").write_text("\n".join(classes[-2:]))
    assert main([*command, str(photo.parent), *flags]) == 0
    assert sorted(read_text_table(tmp_path / "out.csv")["labels"][0].split()) == sorted(classes[-2:])


def test_a_checklist_holds_where_a_mask_rules_out_all_of_it(toy):
    model = snakeclef.load(toy / "model")
    query, listed = model.query([min(toy.glob("data/pubtest/*"))], {}, None), np.arange(6) == 4
    post_processor = PostProcessor.of(model.bundle, query, listed)
    result = post_processor.combine([])
    result.probabilities[:], result.table["prediction"] = np.eye(6)[1], 1
    assert post_processor.details(result, None)["class_id"].tolist() == [model.bundle.classes[4]]
    assert post_processor.to_submit(result).tolist() == [listed.tolist()]


@pytest.mark.parametrize("table", ["image_id\nsnake\n", "file_path\nsnake.jpg\n"])
def test_the_advice_for_an_ambiguous_photo_can_be_followed(toy, tmp_path, capsys, table):
    photos(tmp_path, ["monday/snake.jpg", "tuesday/snake.jpg"])
    (tmp_path / "test.csv").write_text(table)
    command = ["identify", str(toy / "model"), str(tmp_path / "test.csv"), "--out", str(tmp_path / "out.csv")]
    assert main(command) == 2
    assert "give identify its folder with --photos" in capsys.readouterr().err
    assert main([*command, "--photos", str(tmp_path / "monday")]) == 0
    assert len(read_text_table(tmp_path / "out.csv")) == 1


@pytest.mark.parametrize(
    ("table", "wanted", "others"),
    [
        ("test.csv", ["monday/a.jpg", "tuesday/b.jpg"], []),
        ("test.csv", ["photos/a.jpg", "photos/B.JPG"], []),
        ("test.csv", ["test/a.jpg", "test/b.jpg"], ["train/a.jpg", "train/b.jpg"]),
        ("train.csv", ["train/a.jpg", "train/b.jpg"], ["test/a.jpg", "test/b.jpg"]),
        ("test.csv", ["x-large_size/a.jpg", "x-large_size/b.jpg"], ["x-small_size/a.jpg", "x-small_size/b.jpg"]),
    ],
)
def test_a_tables_photos_are_found_as_in_training(toy, tmp_path, table, wanted, others):
    photos(tmp_path, wanted + others)
    (tmp_path / table).write_text("file_path\na.jpg\nb.jpg\n")
    query = snakeclef.load(toy / "model").query([tmp_path / table], {}, None)
    assert [query.folder / path for path in query.photos["location"]] == [tmp_path / path for path in wanted]


def test_a_place_far_from_every_sighting_is_not_used(toy, capsys):
    model, photo = snakeclef.load(toy / "model"), min(toy.glob("data/pubtest/*"))
    calibrations = model.bundle.description["calibrations"]
    calibrations[1:] = [next(one for one in calibrations if len(one["fields"]) == 1) | {"fields": [PLACE]}]
    ranges = Ranges.fit(grid.cells(np.array([-10.0]), np.array([-50.0])), np.array([0]), np.array([30.0]), 6)
    vars(model.bundle)["prior"] = lambda fields: Prior(np.zeros(6, np.float32), dict.fromkeys(fields, ranges))
    assert model.identify(photo, latitude=-14, longitude=-47).attrs["fields"] == [PLACE]
    assert_same(model.identify(photo, latitude=-10, longitude=50), model.identify(photo))
    assert "may lack the species" in capsys.readouterr().err


@pytest.mark.parametrize("error", [KeyboardInterrupt(), RuntimeError("CUDA out of memory")])
def test_identify_does_not_claim_to_have_saved_its_progress(toy, monkeypatch, capsys, error):
    monkeypatch.setattr(Identifier, "predict_one", Mock(side_effect=error))
    assert main(["identify", str(toy / "model"), str(min(toy.glob("data/pubtest/*")))]) == 1
    assert re.fullmatch(r"snakeclef: (Stopped|A GPU is out of memory[^.]*)\.\n", capsys.readouterr().err)
