import pytest

from snakeclef.errors import InputError
from snakeclef.tables.columns import as_flags, as_ids
from snakeclef.tables.csv_reader import read_table
from snakeclef.tables.dataset import class_map
from snakeclef.tables.metadata import country_code

COLUMNS = {"observation_id": ("observation_id",), "code": ("code",)}
CLEAN = 'observation_id,code,country\n7,NA,"Washington, D.C."\n12,BR,Pará\n'


def read(tmp_path, content):
    path = tmp_path / "table.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_table(path, COLUMNS, {"country": ("country",)})


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "observation_id;code;country\n7;NA;Washington, D.C.\n12;BR;Pará",
        "Observation ID\tCODE\tCountry\n7\tNA\tWashington, D.C.\n\t\t\n12\tBR\tPará\n",
        'Snakes, 2022\n\nObservationId , code, country,\n 7 , NA, "Washington, D.C.",\n,,,\n\n12,BR,Pará,\n',
        CLEAN.replace("12,", "observation_id,code,country\n12,"),
    ],
)
def test_a_table_reads_alike_however_it_was_saved_and_namibia_is_a_country(tmp_path, text):
    assert read(tmp_path, text).to_dict("list") == {
        "observation_id": ["7", "12"],
        "code": ["NA", "BR"],
        "country": ["Washington, D.C.", "Pará"],
    }


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("observation_id,code\n", "no rows"),
        ("observation_id,kode\n1,BR\n", "no column code"),
        ("title\nobservation_id,code\n1,BR\n\n2\n", "row 5: code is empty"),
        ("title\nobservation_id,code\n1,BR\n2,BR,x\n", "line 4"),
        ('observation_id,code\n1,BR\n2,"US', "EOF inside string"),
        ("observation_id,code,Code\n1,BR,US\n", "two columns"),
        (CLEAN.encode("cp1252"), "row 3: this is not UTF-8"),
    ],
)
def test_a_bad_table_is_refused_with_its_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=f"table.csv.*{message}"):
        read(tmp_path, content)


def test_a_cell_may_span_lines_and_a_row_may_end_early(tmp_path):
    assert read(tmp_path, CLEAN.replace("D.C.", "D.\nC."))["country"].tolist() == ["Washington, D.\nC.", "Pará"]
    assert read(tmp_path, CLEAN.replace(",Pará", ""))["country"].tolist() == ["Washington, D.C.", ""]


def test_ids_and_flags_as_spreadsheets_write_them(tmp_path):
    table = read(tmp_path, "observation_id,code,country\n12.0,TRUE,1.50\n007,0,2.0\n")
    assert as_ids(tmp_path, table["observation_id"]).tolist() == ["12", "007"]
    assert as_ids(tmp_path, table["country"]).tolist() == ["1.50", "2.0"]
    assert as_flags(tmp_path, table["code"]).tolist() == ["True", "False"]
    with pytest.raises(InputError, match=r"row 2: country '1.50' is not a flag"):
        as_flags(tmp_path, table["country"])


def test_classes_sort_as_numbers():
    assert class_map(["10", "adder", "9", "100"]).tolist() == ["9", "10", "100", "adder"]


def test_the_organisers_spellings_of_countries():
    known = {
        "bolivia, plurinational state of": "BO", "congo, the democratic republic of the": "CD", "congo": "CG",
        "iran, islamic republic of": "IR", "venezuela, bolivarian republic of": "VE", "côte d' ivoire": "CI",
        "united states": "US", "curacao": "CW", "bonaire": "BQ", "sint eustatius and saba": "BQ",
        "us virgin islands": "VI", "british virgin islands": "VG", "saint barthelemy": "BL", "aland islands": "AX",
        "reunion": "RE", "north korea": "KP", "laos": "LA", "vatican": "VA", "kosovo": "XK", "niger": "NE",
        "namibia": "NA", "turkey": "TR", "atlantis": None,
    }  # fmt: skip
    assert {name: country_code(name) for name in known} == known
    assert {name: country_code(name.replace(" ", ".")) for name in known} == known
