"""`snakeclef serve` in a process of its own, as a script and a browser meet it."""

import base64
import csv
import html
import io
import json
import os
import re
import shutil
import signal
import socket
import struct
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from types import SimpleNamespace

import psutil
import pytest
from PIL import Image

import snakeclef
from helpers import ROOT
from snakeclef.cli import main
from snakeclef.commands import parser
from snakeclef.deploy.identify import CAUTION
from snakeclef.deploy.output import percent
from snakeclef.tables.sightings import PLACE, SEASON
from test_identify import export_toy

if not find_spec("gradio"):
    pytest.skip("needs the extra `serve`", allow_module_level=True)

import httpx

MARKUP = "<img src=x onerror=\"document.title='ran'\"></script>${7*7}{{7*7}}**a**"
# The command, in a process that can open no connection and says when it tries to.
OFFLINE = """
import sys
def refuse(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname", "socket.sendto"):
        print("tried the network:", arguments, file=sys.stderr, flush=True)
        raise OSError("offline")
sys.addaudithook(refuse)
from snakeclef.cli import main
sys.exit(main())
"""


@pytest.fixture(scope="module")
def server(download, tmp_path_factory):
    """Its model has markup and a formula in each name, and its checklist lacks one species."""
    folder = export_toy(download, tmp_path_factory.mktemp("served"), lambda name: f"={name} {MARKUP}")
    model, scratch, log = snakeclef.load(folder / "model"), folder / "scratch", folder / "log.txt"
    (checklist := folder / "list.txt").write_text("\n".join(model.bundle.classes[1:]))
    scratch.mkdir()
    with (folder / "huge.jpg").open("wb") as huge:
        huge.truncate(200 * 10**6)
    command = [sys.executable, "-c", OFFLINE, "serve", "model", "--port", "0", "--species", checklist]
    environment = os.environ | {"PYTHONPATH": str(ROOT / "pipeline"), "TMPDIR": str(scratch)}
    with (
        log.open("w") as errors,
        subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE, stderr=errors) as process,
    ):
        try:
            address = re.search(r"http://\S+", process.stdout.readline().decode())
            assert address, log.read_text()
            with httpx.Client(base_url=address[0], timeout=120, trust_env=False) as client:
                yield SimpleNamespace(
                    address=address[0], client=client, folder=folder, scratch=scratch, log=log, pid=process.pid,
                    model=model.limited_to(checklist), photos=sorted(folder.glob("data/pubtest/*")),
                )  # fmt: skip
        finally:
            process.send_signal(signal.SIGINT)
    assert process.returncode == 0
    assert not re.search("tried the network|Traceback", log.read_text()), log.read_text()


def post(server, path, *photos, **fields):
    """A photo is a path, or a name and bytes."""
    files = [("photo", photo if isinstance(photo, tuple) else (photo.name, photo.read_bytes())) for photo in photos]
    return server.client.post(path, files=files, data=fields)


def assert_nothing_is_kept(server):
    assert not [path for path in server.scratch.rglob("*") if path.is_file()]
    assert not [file for file in psutil.Process(server.pid).open_files() if str(server.scratch) in file.path]


def test_the_http_call_gives_what_identify_prints(server, capsys):
    flags = ["--code", "Brazil", "--json", "--species", str(server.folder / "list.txt")]
    assert main(["identify", str(server.folder / "model"), *map(str, server.photos[:2]), *flags]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert post(server, "/identify", *server.photos[:2], code="Brazil").json() == printed
    assert printed["fields"] == ["code"]


def test_the_result_shows_a_sure_name_the_genus_and_a_place_that_was_not_used(server):
    from snakeclef.deploy.web.page import result

    assert "Not used: country." in post(server, "/identify.html", server.photos[0], code="Japan").text
    facts = post(server, "/identify", server.photos[0]).json() | {"genus": "Naja", "genus_probability": 0.8}
    sure = result(server.model.bundle, {}, facts | {"sure": True, "familiar": True}, [])
    assert html.unescape(re.search("<h2>([^<]*)</h2>", sure)[1]) == facts["candidates"][0]["name"]
    assert "genus: <b>Naja</b> (80%)" in sure
    unfamiliar = result(server.model.bundle, {}, facts | {"sure": False, "familiar": False}, [])
    assert "none of the 6 species" in unfamiliar
    assert "<h2>" not in unfamiliar
    placed = result(
        server.model.bundle, {"latitude": "", "date": "2024-03-01"}, facts | {"fields": [PLACE, SEASON]}, []
    )
    assert "The photo itself gave the latitude and longitude. " in placed


def test_the_page_asks_for_the_fields_that_the_model_has(server):
    from snakeclef.deploy.web.page import create_page

    model = snakeclef.load(server.folder / "model")
    model.bundle.description["calibrations"][-1]["fields"] = ["code", PLACE, SEASON]
    parts = create_page(model).get_config_file()["components"]
    inputs = [part["props"] for part in parts if part["type"] in ("dropdown", "textbox")]
    assert [one["label"] for one in inputs] == ["Country", "Latitude", "Longitude", "Date"]
    assert ("Brazil", "Brazil") in inputs[0]["choices"]


def test_twenty_users_at_once_each_get_their_own_result(server):
    """All call their photo by one name, and half of them also ask where the model looked."""
    asked = [(server.photos[user // 2], ["BR", "IN"][user % 2]) for user in range(20)]

    def visit(photo, code):
        upload = "image.jpg", photo.read_bytes()
        assert code == "BR" or "<img" in post(server, "/identify.html", upload).text
        return post(server, "/identify", upload, code=code).json()["candidates"]

    with ThreadPoolExecutor(20) as pool:
        results = list(pool.map(visit, *zip(*asked, strict=True)))
    assert results == [server.model.identify(photo, code=code).to_dict("records") for photo, code in asked]
    assert len(set(map(str, results))) == 20
    assert_nothing_is_kept(server)


def test_a_bad_upload_gets_a_message(server):
    photo = server.photos[0]
    Image.new("1", (8, 8)).save(png := io.BytesIO(), "PNG")
    header = b"IHDR" + struct.pack(">II", 30_000, 30_000) + png.getvalue()[24:29]
    vast = png.getvalue()[:12] + header + struct.pack(">I", zlib.crc32(header)) + png.getvalue()[33:]
    for uploads, fields, message in (
        ([("notes.jpg", b"words" * 10**6)], {}, "notes.jpg is unreadable: not a photo"),
        ([photo, ("empty.jpg", b"")], {}, "empty.jpg is unreadable"),
        ([("test.csv", f"file_path\n{photo}\n".encode())], {}, "not a photo"),
        ([("cut.jpg", photo.read_bytes()[:-100])], {}, "cut.jpg is cut off"),
        ([("vast.png", vast)], {}, "over the limit of 250 megapixels"),
        ([photo] * 13, {}, "at most 12 photos"),
        ([], {}, "Add a photo"),
        ([photo], {"code": "Atlantis"}, "no country's"),
        ([photo], {"species": str(server.folder / "list.txt")}, "no field 'species'"),
    ):
        response = post(server, "/identify", *uploads, **fields)
        assert response.status_code == 400
        assert message in response.json()["detail"]
        assert str(server.scratch) not in response.text
    assert "limit of 200 MB" in post(server, "/identify", server.folder / "huge.jpg").json()["detail"]
    assert server.client.post("/identify", content=iter([b"of no stated length"])).status_code == 411
    assert post(server, "/identify", photo).status_code == 200
    assert_nothing_is_kept(server)


def test_it_serves_only_this_computer_and_no_other_file(server):
    assert {found.laddr.ip for found in psutil.Process(server.pid).net_connections()} == {"127.0.0.1"}
    (server.folder / "private.txt").write_text("private")
    for start in ("/", "/gradio_api/file=", f"/gradio_api/file={server.folder}/", f"/static/{server.folder}/"):
        assert server.client.get(start + "private.txt").status_code in (403, 404)
    assert server.client.post("/gradio_api/upload", files={"files": ("a.jpg", b"photo")}).status_code == 404
    assert server.client.get("/config").json()["analytics_enabled"] is False
    assert "tried the network" not in server.log.read_text()
    assert_nothing_is_kept(server)


def test_the_address_that_is_printed_can_be_opened():
    from snakeclef.deploy.web.server import addresses

    assert (addresses("127.0.0.1", 80), addresses("::1", 80)) == ("http://127.0.0.1:80", "http://[::1]:80")
    assert addresses("0.0.0.0", 80) == f"http://127.0.0.1:80 (from another device, http://{socket.gethostname()}:80)"


def test_a_busy_port_and_a_missing_extra_are_explained(server, capsys, monkeypatch):
    command = ["serve", str(server.folder / "model"), "--port", server.address.rpartition(":")[2]]
    assert main(command) == 2
    assert "Name another --host or --port" in capsys.readouterr().err
    monkeypatch.setattr(parser, "find_spec", lambda name: None)
    assert main(command) == 2
    assert "[serve]" in capsys.readouterr().err


@pytest.mark.parametrize("width", [360, 1280])
def test_the_page_in_a_browser(server, width):
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium")
    with playwright.sync_playwright() as driver:
        offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        page = driver.chromium.launch(executable_path=chromium, args=[offline]).new_page()
        page.set_viewport_size({"width": width, "height": 740})
        page.set_default_timeout(120_000)
        requests, errors = [], []
        page.on("request", lambda request: requests.append(request))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: "Content Security Policy" in message.text and errors.append(message.text))
        page.goto(server.address)

        score = server.model.bundle.description["report"]["held_out"]["ensemble"]
        right = round(score["accuracy"] * score["observations"])
        assert f"knows 6 species. It was right for {right} of {score['observations']} " in page.inner_text("#score")
        page.click("#species summary")
        assert page.locator("#species li").all_inner_texts() == sorted(server.model.bundle.species["name"][1:])
        assert page.is_visible("#camera") == (width == 360)

        page.set_input_files("#choose", server.folder / "huge.jpg")
        assert "huge.jpg is over the limit of 200 MB" in page.inner_text(".problem")
        page.set_input_files("#choose", server.photos[0])
        drop = """encoded => {
            const dataTransfer = new DataTransfer();
            dataTransfer.items.add(new File([Uint8Array.from(atob(encoded), c => c.charCodeAt(0))], "=1+1.jpg"));
            document.getElementById("picker").dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true}));
        }"""
        page.evaluate(drop, base64.b64encode(server.photos[1].read_bytes()).decode())
        page.get_by_label("Country").fill("Brazil")
        assert {request.method for request in requests} == {"GET"}  # Nothing is sent before a button is pressed.

        page.get_by_role("button", name="Identify one animal").click()
        expected = server.model.identify(server.photos[:2], code="BR")
        assert re.match("Not sure|Unfamiliar|This may be a species that is not", page.inner_text("#verdict"))
        assert page.locator("#candidates span").all_inner_texts() == expected["name"].tolist()
        assert page.locator("#candidates b").all_inner_texts() == list(map(percent, expected["probability"]))
        assert "medically important" in page.inner_text("#answer")
        assert page.inner_text("#caution") == CAUTION
        assert "Also used: country." in page.inner_text("#answer")
        page.wait_for_function("[...document.querySelectorAll('#looks img')].filter(i => i.naturalWidth).length == 2")
        assert page.evaluate("document.documentElement.scrollWidth") <= width

        page.get_by_label("Country").fill("India")
        page.keyboard.press("Enter")
        page.wait_for_selector("#verdict", state="detached")
        page.set_input_files("#choose", {"name": f"{MARKUP[:11]}>.jpg", "mimeType": "image/jpeg", "buffer": b"words"})
        page.get_by_role("button", name="Identify one animal").click()
        assert page.inner_text(".problem").startswith("<img src=x >.jpg is unreadable")

        page.get_by_role("button", name="Each photo to a CSV").click()
        with page.expect_download() as download:
            page.click("#answer a")
        assert "Named 2 of 3 photos" in page.inner_text("#answer")
        rows = list(csv.DictReader(download.value.path().read_text("utf-8").splitlines()))
        assert [row["photo"] for row in rows] == [server.photos[0].name, "'=1+1.jpg", "<img src=x >.jpg"]
        for row, photo in zip(rows[:2], server.photos[:2], strict=True):
            best = server.model.identify(photo, code="IN").iloc[0]
            assert (row["name"], row["probability"]) == ("'" + best["name"], f"{best['probability']:.4f}")
        assert (rows[2]["name"], "not a photo" in rows[2]["problem"]) == ("", True)

        assert (page.title(), errors) == ("Name the species", [])
        assert all(request.url.removeprefix("blob:").startswith((server.address, "data:")) for request in requests)
    assert_nothing_is_kept(server)
