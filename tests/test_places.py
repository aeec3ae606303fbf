"""Priors from coordinates, dates and measurements, on synthetic sightings."""

import datetime
import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from PIL import Image
from PIL.ExifTags import GPS, IFD, Base
from sklearn.metrics.pairwise import haversine_distances

import snakeclef
from helpers import read_text_table
from snakeclef.cli import main
from snakeclef.config.recipe import PriorsConfig
from snakeclef.errors import InputError
from snakeclef.scoring import ranges
from snakeclef.scoring.bins import is_measurement
from snakeclef.scoring.priors import Prior, count_observations, subsets
from snakeclef.tables import grid
from snakeclef.tables.dataset import NO_RANGES
from snakeclef.tables.exif import read_exif
from snakeclef.tables.sightings import PLACE, SEASON, as_cells, as_months, with_place_and_season

CLASSES = 8


def km(one, other):
    return 6371 * haversine_distances(np.radians(one), np.radians(other))


def centres(numbers):
    x, y, z = grid.centres(numbers).T
    return np.degrees(np.c_[np.arcsin(z / 6371), np.arctan2(y, x)])


def text(*cells):
    return pd.Series(cells, dtype=str)


def test_cells_are_over_20_km_across_at_any_latitude():
    rng = np.random.default_rng(0)
    points = np.r_[rng.uniform((-90, -180), (90, 180), (300, 2)), [[90, 180], [-90, -180], [0, 180], [75, -180]]]
    numbers = grid.cells(*points.T)
    middles = centres(numbers)
    assert np.diag(km(points, middles)).max() < 23
    # Whatever lies within 10 km of a centre, in any direction, is in its cell.
    middles, numbers = (one[abs(points[:, 0]) < 85] for one in (middles, numbers))
    for angle in np.arange(8) * np.pi / 4:
        north, east = 10 / 111.2 * np.cos(angle), 10 / 111.2 * np.sin(angle) / np.cos(np.radians(middles[:, 0]))
        assert (grid.cells(middles[:, 0] + north, middles[:, 1] + east) == numbers).all()


@pytest.mark.parametrize("middle", [(0, 30), (-17, 180), (88, 0)])
def test_the_kernels_are_near_exact_ones_also_at_the_date_line_and_the_pole(middle):
    rng = np.random.default_rng(1)
    labels = rng.integers(0, CLASSES, 700)
    spread = rng.normal(0, 2, (CLASSES, 2))[labels] + rng.normal(0, 1, (700, 2))
    cells = grid.cells((middle[0] + spread[:, 0]).clip(max=90), middle[1] + spread[:, 1])
    (seen, asked), members = np.split(cells, [600]), np.eye(CLASSES)[labels[:600]]
    of_country, sizes = np.log(rng.uniform(0.1, 1, (100, CLASSES))), members.sum(0)
    shares = np.exp(of_country) * (sizes + 0.3)
    shares = in_country = shares / shares.sum(1, keepdims=True)
    for width in (540, 180, 60, 20):
        near = np.exp(-((km(centres(asked), centres(seen)) / width) ** 2) / 2) @ members
        shares = (near + 20 * shares) / (near.sum(1, keepdims=True) + 20)
    exact = np.log((sizes * shares / in_country + 0.3) / (sizes + 0.3))
    ours = ranges.Ranges.fit(seen, labels[:600], np.ones(600), CLASSES).log_likelihoods(asked, of_country)
    assert abs(ours - exact).mean() < 0.1 * exact.std()


def prior_for(train, fields, asked):
    train = train.assign(observation_id=train.index.astype(str), fold=0)
    classes = pd.Index(sorted(set(train["class_id"])))
    prior = Prior.fit(count_observations(train, fields, NO_RANGES), classes, fields, PriorsConfig())
    return prior.log_priors({name: field.rows(asked, name) for name, field in prior.fields.items()})


def test_a_place_backs_off_to_the_country_and_spares_a_class_whose_coordinates_are_withheld():
    rows = [("a", "KE", "-1", "37"), ("b", "KE", "3", "40"), ("c", "KE", "0", "0"), ("d", "GH", "6", "-1")] * 30
    train = with_place_and_season(pd.DataFrame(rows, columns=["class_id", "code", "lat", "lon"]))
    asked = with_place_and_season(pd.DataFrame({"code": "KE", "lat": ["-1.1", "60", ""], "lon": ["37", "100", ""]}))
    by_code, by_place, _ = prior_for(train, ["code", PLACE], asked)
    assert by_place[0, 0] > 0 > by_place[0, 1]
    assert_allclose([by_place[0, 2], *by_place[1], *by_place[2]], 0, atol=1e-5)
    assert (by_code[:, 0] > by_code[:, 3] + 2).all()


def test_the_season_by_hand():
    train = pd.DataFrame({"class_id": ["a"] * 8 + ["b"] * 4, SEASON: ["12"] * 8 + ["6"] * 4})
    by_month, _ = prior_for(train, [SEASON], pd.DataFrame({SEASON: ["1", "unknown"]}))
    # January gets 2 of December's 8. With one more sighting in each month, it has 3 of all 24.
    assert_allclose(np.exp(by_month), [[(2 + 20 / 8) / 28, (20 / 8) / 24], [1, 1]], rtol=1e-5)


def test_coordinates_as_people_write_them():
    usual = str(grid.cells(np.array([-1.2917]), np.array([36.82]))[0])
    same = [("-1,2917", "36,82"), ("\N{MINUS SIGN}1.2917", "+3.682e1"), ("1.2917 S", "E36.82")]
    same += [("1°17'30\"S", "36° 49.2' e"), ("-1 17 30", "36.82°")]
    none = [("0", "0,0"), ("", "36"), ("91", "36"), ("NA", "nan"), ("36.82 E", "1.29 S"), ("1.2.3", "inf")]
    north, east = zip(*same, *none, strict=True)
    assert as_cells(text(*north), text(*east)).tolist() == [usual] * len(same) + ["unknown"] * len(none)
    assert (as_cells(text("0", "1"), text("1", "0")) != "unknown").all()
    # These columns are swapped, so the rows that are in range are wrong too.
    assert (as_cells(text("-100", "-95", "-80", "-75"), text("40", "41", "42", "43")) == "unknown").all()


@pytest.mark.parametrize(
    ("dates", "months"),
    [
        (["2024-03-01", "2024-3", "2024/03/01", "20240301", "2024:03:01 10:00:00", "2024.03.01"], [3] * 6),
        (["2024-03-01T23:10:00+02:00", "2024-03-01 10:00 Europe/Mariehamn", "1 Mar 2024", "March 1, 2024"], [3] * 4),
        (["2024-03-01/2024-03-05", "2024-03-01/05", "2024-01-01/2024-12-31", "2023/2024"], [3, 3, 0, 0]),
        (["2024", "2024.5", "2024-13-01", "45352", "", "unknown", "0000:00:00 00:00:00"], [0] * 7),
        (["01/03/2024", "25/04/2024 10:00", "2024-05-01"], [3, 4, 5]),
        (["1/3/24", "4/25/24 9:00 PM"], [1, 4]),
        (["01/03/2024", "02.04.2024", "05/05/2024"], [0, 0, 5]),
        (["01/03/2024", "25/04/2024", "06/25/2024"], [0, 4, 6]),
    ],
)
def test_dates_as_people_write_them(dates, months):
    assert as_months(text(*dates)).tolist() == [str(month or "unknown") for month in months]


@pytest.mark.parametrize(
    "headers",
    [
        ("decimalLatitude", "decimalLongitude", "eventDate"),
        ("latitude", "longitude", "observed_on"),
        ("LAT", "Lng", "Date"),
    ],
)
def test_usual_headers(headers):
    rows = pd.DataFrame([("55.7", "12.5", "2020-09-17"), ("55.7", "12.5", "")], columns=headers).assign(month="10.0")
    assert with_place_and_season(rows)[[PLACE, SEASON]].to_numpy().tolist() == [["7280542", "9"], ["7280542", "10"]]


def test_measurements_are_told_from_ids():
    rng = np.random.default_rng(0)
    recurring, spread = (pd.Series(rng.integers(0, most, 600), name="site").astype(str) for most in (300, 10_000))
    assert not is_measurement(recurring)
    assert all(map(is_measurement, (spread, recurring + ",5", recurring.rename("Elevation_m"))))


def test_an_export_of_many_fields_has_few_calibrations_and_one_for_exif():
    fields = ["code", "endemic", "habitat", PLACE, SEASON]
    cases = subsets(fields)
    assert (len(cases), cases[0], cases[-1]) == (13, (), tuple(fields))
    assert [case for case in cases if set(case) <= {PLACE, SEASON}][-1] == (PLACE, SEASON)


def sightings(rng, rows=900):
    """Nothing in these says anything of the label."""
    table = pd.DataFrame({"file_path": [f"{row}.jpg" for row in range(rows)], "label": rng.integers(0, CLASSES, rows)})
    table[["latitude", "longitude"]] = rng.uniform(-40, 40, (rows, 2)).round(4)
    return table.assign(date=dates(rng.integers(0, 365, rows), rng))


def dates(days, rng):
    years = pd.to_datetime(rng.integers(1990, 2020, len(days)).astype(str))
    return (years + pd.to_timedelta(np.asarray(days, int), "D")).strftime("%Y-%m-%d")


def lay_out(project, table, rng, lead=1.5):
    """The last third is the test, with its answers. The logits favour the target by `lead`."""
    project.data.mkdir(exist_ok=True)
    table[: len(table) * 2 // 3].to_csv(project.data / "train.csv", index=False)
    table[len(table) * 2 // 3 :].to_csv(project.data / "test.csv", index=False)
    logits = lead * (rng.normal(size=(len(table), CLASSES)) + lead * np.eye(CLASSES)[table["label"]])
    scores = pd.DataFrame(logits, table["file_path"], list(map(str, range(CLASSES))))
    scores.reset_index().to_parquet(project.folder / "scores.parquet")
    (project.folder / "tiny.toml").write_text('[members.outside]\nscores = "scores.parquet"\n')


def accuracy(project, table, *settings):
    project.run("run", "--set", "decisions.objective=accuracy", *settings)
    predicted = project.submission().set_index("file_path")["label"].astype(int)
    return (predicted == table.set_index("file_path")["label"][predicted.index]).mean()


@pytest.mark.parametrize("telling", [PLACE, SEASON, "elevation"])
def test_the_field_that_tells_gains_and_an_idle_season_stays_weak(own, telling):
    rng = np.random.default_rng(2)
    table, noise = sightings(rng), rng.normal(size=900)
    if telling == PLACE:
        table = table.assign(latitude=rng.normal(10, 1, 900), longitude=3 * table["label"] + 2 * noise)
    elif telling == SEASON:
        table["date"] = dates(45 * table["label"] + 30 * noise, rng)
    else:
        table["elevation"] = (300 * table["label"] + 200 * noise).round()
    lay_out(own, table, rng)
    without = accuracy(own, table, "priors.fields=[]")
    named = ["priors.fields=[latitude,longitude,date,elevation]"] if telling == "elevation" else []
    assert accuracy(own, table, *named) > without + 0.12
    strengths = own.report()["decisions"]["strengths"]
    assert strengths.pop(telling) > 0.75
    assert strengths.get(SEASON, 0) < 0.5


@pytest.mark.parametrize("header", ["recordedBy", None])
def test_observers_do_not_leak_and_move_no_fold(own, header):
    # Each observer photographs one species at one spot on one day. A new observer's spot tells nothing.
    rng = np.random.default_rng(3)
    table = sightings(rng, 90).iloc[np.arange(900) // 10].reset_index(names="observer")
    table["file_path"] = [f"{row}.jpg" for row in range(900)]
    if header:
        table["date"] = dates(table["observer"] * 4, rng)
    table = table.rename(columns={"observer": header}) if header else table.drop(columns="observer")
    lay_out(own, table[["file_path", "label"]], np.random.default_rng(4))
    accuracy(own, table)
    folds, without = own.files("*fold*.csv")[0].read_bytes(), own.report()["held_out"]["ensemble"]["accuracy"]
    lay_out(own, table, np.random.default_rng(4))
    accuracy(own, table)
    assert list(own.report()["decisions"]["strengths"]) == [PLACE, SEASON]
    assert own.report()["held_out"]["ensemble"]["accuracy"] == pytest.approx(without, abs=0.03)
    assert [path.read_bytes() for path in own.files("*fold*.csv")] == [folds]


def test_a_species_author_is_no_observer(own):
    rng = np.random.default_rng(2)
    table = sightings(rng, 300)
    table = table.assign(latitude=10, longitude=3 * table["label"] + rng.normal(size=300))
    reports = []
    for columns in ({}, {"Author": "Linnaeus, 175" + table["label"].astype(str)}):
        lay_out(own, table.assign(**columns), np.random.default_rng(4))
        own.run()
        reports.append(own.report()["held_out"]["ensemble"])
    assert reports[0] == reports[1]


def test_a_wholly_unusable_column_is_named(own):
    rng = np.random.default_rng(5)
    lay_out(own, sightings(rng, 120).assign(latitude=120, date="01/03/2024"), rng)
    assert main(["priors", *own.flags()]) == 0
    said = own.capsys.readouterr().err
    assert all(f"120 photos have no usable {field}" in said for field in (PLACE, SEASON))


def test_unusable_cells_are_named_and_other_dates_are_no_categories(own):
    rng = np.random.default_rng(5)
    table = sightings(rng, 120)
    lay_out(own, table.assign(uploaded=table["date"], date=["01/03/2024", *table["date"][1:]]), rng)
    assert main(["run", *own.flags()]) == 0
    assert "1 photos have no usable time of year" in (said := own.capsys.readouterr().err)
    assert "0.jpg with date '01/03/2024'" in said
    assert "holds dates" in own.refusal("run", "--set", "priors.fields=[uploaded]")
    lay_out(own, table.drop(columns="longitude"), rng)
    assert "needs the columns latitude and longitude" in own.refusal("run", "--set", "priors.fields=[latitude]")


def with_exif(source, path, taken="2021:07:14 09:30:00"):
    exif = Image.Exif()
    exif[IFD.Exif] = {Base.DateTimeOriginal: taken}
    exif[IFD.GPSInfo] = {
        GPS.GPSLatitudeRef: "S", GPS.GPSLatitude: (10, 30, 0), GPS.GPSLongitudeRef: "W", GPS.GPSLongitude: (49, 59, 24),
    }  # fmt: skip
    path.parent.mkdir(exist_ok=True)
    Image.open(source).save(path, exif=exif.tobytes())
    return path


def test_exif_of_each_format(project):
    photo, folder = project.photo("test", 0), project.folder
    paths = [with_exif(photo, folder / f"a.{ending}") for ending in ("jpg", "png", "webp", "heic")]
    assert read_exif(paths).to_numpy().tolist() == [["10.500000 S", "49.990000 W", "2021:07:14 09:30:00"]] * 4
    others = [with_exif(photo, folder / "b.jpg", "2000:01:01 00:00:07"), photo, folder / "tiny.toml", folder / "none"]
    assert read_exif(others)["date"].tolist() == [""] * 4


def test_an_export_hides_exact_places_and_days_and_agrees_with_the_pipeline(project):
    def write(nudge, day):
        for split in ("train", "test"):
            table = project.table(split)
            number, _ = pd.factorize(table["observation_id"])
            kinds = table["class_id"].astype(int) // 5 if split == "train" else number % 6
            middles = centres(grid.cells(-10.5 + 2.0 * np.asarray(kinds), -50 + number % 3 / 4))
            table[["decimalLatitude", "decimalLongitude"]] = (middles + nudge).round(5)
            table["eventDate"] = [f"{2000 + day}-{2 * kind + 1:02}-{day}" for kind in kinds]
            table.assign(recordedBy=[f"Zoe {one % 9}" for one in number]).to_csv(project.table_path(split), index=False)

    def export(name):
        project.run("run")
        project.run("export", str(project.folder / name))
        paths = (project.folder / name).rglob("*.*")
        return {path.relative_to(project.folder / name): path.read_bytes() for path in paths}

    # Every sighting moves by 22 km within its cell, and to another day and year, and not one exported byte changes.
    write(-0.07, 13)
    before = export("before")
    write(0.07, 27)
    assert export("model") == before
    assert not any(b"Zoe" in content for content in before.values())
    counts = pd.read_parquet(project.folder / "model/priors.parquet")
    assert {PLACE, SEASON} < set(counts["field"])
    assert ("part" not in counts, counts["fold"].max()) == (True, 0)

    model, theirs = snakeclef.load(project.folder / "model"), pd.read_parquet(project.files("test.parquet")[0])
    out = project.folder / "s.csv"
    assert main(["identify", str(model.bundle.folder), str(project.table_path("test")), "--out", str(out)]) == 0
    pd.testing.assert_frame_equal(read_text_table(out), project.submission())
    assert_allclose(model.identify(project.table_path("test"))["probability"], theirs["confidence"], atol=5e-3)

    photo = with_exif(project.photo("test", 0), project.folder / "new/a.png")
    from_exif, bare = model.identify(photo), model.identify(photo, latitude="unknown", date="unknown")
    assert (from_exif.attrs["fields"], bare.attrs["fields"]) == ([PLACE, SEASON], [])
    given = model.identify(project.photo("test", 0), latitude=-10.5, longitude=-49.99, date=datetime.date(2020, 7, 1))
    pd.testing.assert_frame_equal(from_exif, given)
    assert model.identify(photo.parent)["probability"][0] == pytest.approx(given["probability"][0], abs=1e-4)
    project.capsys.readouterr()
    assert main(["identify", str(model.bundle.folder), str(photo), "--lat", "-0.5", "--lon=-49,99", "--json"]) == 0
    north = pd.DataFrame(json.loads(project.capsys.readouterr().out)["candidates"]).set_index("class_id")["probability"]
    south = given.set_index("class_id")["probability"]
    assert north["25"] > south.get("25", 0)
    assert south["0"] > north.get("0", 0)
    for faulty in ({"lat": 10}, {"lat": 100, "lon": 10}, {"lat": 0, "lon": 0}, {"date": "01/03/2024"}):
        with pytest.raises(InputError, match="gives no"):
            model.identify(photo, **faulty)
