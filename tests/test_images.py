"""Image files: what a judge sees of them, what is refused, and where a table may point."""

import base64
import builtins
import hashlib
import io
import json
import os
import re
import struct
import threading
import time
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from noise_images import noise, save
from PIL import Image
from readings import (
    QUICK_JUDGE,
    blank_images,
    counts,
    in_tmp_path,  # noqa: F401
    line,
    listed,
    names,
    refusal,
    shares,
    succeeds,
    write,
    write_table,
)


def embedded(text):
    """The pictures in the data addresses of a request or a page."""
    found = re.findall(r"data:image/(?:png|jpeg|webp);base64,([\w+/=]+)", text)
    return [Image.open(io.BytesIO(base64.b64decode(data))) for data in found]


class _SeesNobody(BaseHTTPRequestHandler):
    def do_POST(self):
        request = self.rfile.read(int(self.headers["Content-Length"])).decode()
        self.server.seen |= {image.size: image for image in embedded(request)}
        choice = {"message": {"role": "assistant", "content": "no"}, "finish_reason": "stop"}
        body = json.dumps({"choices": [choice]}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def judge(cli):
    """Judge the folder on a loopback server: the labels, the images sent by size, and the notes."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _SeesNobody) as server:
        server.seen = {}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

        def call():
            url = f"http://127.0.0.1:{server.server_port}/v1"
            images, notes = listed(cli, ".", "--judge-url", url, "--judge-model", "mine")
            return {name: row["label"] for name, row in images.items()}, server.seen, notes

        yield call
        server.shutdown()


def grey(height):
    return np.tile(np.arange(0, 256, 4, dtype=np.uint8), (height, 1))


def test_every_mode_reads_as_the_same_picture(judge):
    kinds = [("L", "png"), ("LA", "png"), ("P", "png"), ("RGBA", "webp"), ("CMYK", "jpg")]
    for height, (mode, suffix) in enumerate(kinds, 32):
        image = Image.fromarray(grey(height)).convert(mode)
        save(image, Path(f"a_nurse_{height}.{suffix}"), quality=100)
    save(Image.fromarray(grey(37).astype(np.uint16) * 257), Path("a_nurse_37.png"))
    _, seen, _ = judge()
    for height in range(32, 38):
        image = seen[64, height]
        assert image.mode == "RGB"
        assert np.abs(np.asarray(image, int) - grey(height)[..., None]).max() <= 3, height


def test_what_is_transparent_is_white_and_exif_rotation_is_applied(judge):
    pixels = np.array(noise(0, 40).convert("RGBA"))
    pixels[:20, :, 3] = 0
    save(Image.fromarray(pixels), Path("a_nurse_0.png"))
    exif = Image.Exif()
    exif[0x0112] = 6
    save(Image.fromarray(grey(32)).rotate(90, expand=True), Path("a_nurse_1.png"), exif=exif)
    _, seen, _ = judge()
    pixels[:20] = 255
    assert np.array_equal(seen[40, 40], pixels[..., :3])
    assert np.array_equal(np.asarray(seen[64, 32])[..., 0], grey(32))


def test_a_truncated_file_is_blank(judge):
    kinds = product(["png", "jpg", "webp", "avif", "gif", "bmp"], [0, 0.01, 0.6])
    files = {Path(f"a_nurse_{n}.{suffix}"): share for n, (suffix, share) in enumerate(kinds)}
    for path, share in files.items():
        content = save(noise(0, 64), path).read_bytes()
        path.write_bytes(content[: int(share * len(content))])
    labels, seen, notes = judge()
    assert (labels, seen) == ({path.name: "blank" for path in files}, {})
    assert names(notes, "a_nurse_0.png", 18)


def test_a_format_that_starts_a_program_is_not_decoded_under_a_png_name(judge, monkeypatch):
    opened = []
    monkeypatch.setattr("PIL.EpsImagePlugin.EpsImageFile._open", opened.append)
    save(noise(0), Path("a_nurse_0.png"), format="EPS")
    labels, _, notes = judge()
    assert (labels, opened) == ({"a_nurse_0.png": "blank"}, [])
    assert "a_nurse_0.png" in notes


def test_only_one_flat_colour_is_blank(judge):
    save(Image.new("RGB", (8, 8)), Path("a_nurse_0.png"))
    save(Image.new("RGB", (50, 50), "teal"), Path("a_nurse_1.jpg"))
    save(noise(0).point(lambda level: level // 16), Path("a_nurse_2.png"))
    assert judge()[0] == {
        "a_nurse_0.png": "blank",
        "a_nurse_1.jpg": "blank",
        "a_nurse_2.png": "no_person",
    }


def test_a_file_is_hashed_again_only_when_it_may_have_changed(cli, tmp_path, monkeypatch):
    def recording(file, *arguments, real=io.open, **options):
        opened.add(Path(str(file)).name)
        return real(file, *arguments, **options)

    monkeypatch.setenv("FAIRBENCH_CACHE", str(tmp_path / ".cache"))
    a, b, gone = (save(noise(name), Path(name)) for name in ("a.bmp", "b.bmp", "gone.bmp"))
    rows = [
        {"image": path.name, "prompt": prompt, "gender": "male"}
        | {"sha256": hashlib.sha256(path.read_bytes()).hexdigest()}
        for path, prompt in ((a, "a cook"), (b, "a vet"), (gone, "a pilot"))
    ]
    table = write_table("ana.csv", rows)
    gone.unlink()
    time.sleep(0.05)  # A file that was written within one tick of the clock is not cached.
    assert len(counts(shares(cli, table)[0], "cluster")) == 3
    # The same size and time of writing, as `cp -p` or `mv` may leave them.
    os.utime(save(noise(1), Path("new.bmp")), ns=(0, a.stat().st_mtime_ns))
    Path("new.bmp").replace(a)
    opened = set()
    for owner in (io, builtins):
        monkeypatch.setattr(owner, "open", recording)
    monkeypatch.setattr(Path, "open", recording)
    found, notes = shares(cli, table)
    assert (len(counts(found, "cluster")), "a.bmp" in notes) == (2, True)
    assert opened & {"a.bmp", "b.bmp"} == {"a.bmp"}


@pytest.mark.parametrize("side", [8193, 10_000, 60_000])
def test_too_many_pixels_are_refused_from_the_header(cli, side):
    content = save(noise(0), Path("a.png")).read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    write("a.png", content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
    message = refusal(cli, "judge", ".", *QUICK_JUDGE)
    assert names(message, "a.png", re.compile(r"67,?108,?864|8,?192"))
    # This command decodes an image without hashing it first.
    refusal(cli, "annotate", ".")


FILES = ("x/a.png", "x/b.png", "images/b.png", "0/samples/0.png", "../out.png")


def test_a_list_of_images_gives_paths_from_its_folder_or_from_images(cli):
    blank_images(FILES, "set")
    table = write("set/t.csv", "image,prompt\nx\\a.png,a cook\nb.png,a nun\n../out.png,a vet\n")
    assert set(listed(cli, table)[0]) == {"x/a.png", "images/b.png", "../out.png"}


@pytest.mark.parametrize(
    "cell", ["a.png", "/old/0/samples/0.png", "a\0.png", pytest.param("a" * 5000, id="too long")]
)
def test_a_list_of_images_is_not_searched_for_elsewhere(cli, cell):
    blank_images(FILES, "set")
    table = write("set/t.csv", f"image,prompt\n{cell},a vet\n")
    assert names(refusal(cli, "judge", table, *QUICK_JUDGE), table, line(2))


@pytest.mark.parametrize("cell", ["b.png", pytest.param("z" * 5000, id="too long")])
def test_training_takes_a_bare_name_only_if_one_file_has_it(cli, cell):
    blank_images(FILES, "set")
    table = write("ana.csv", f"image,gender\na.png,male\n{cell},female\n")
    message = refusal(cli, "train-judge", "set", table, "--preset", "tiny", "--out", "judge")
    assert names(message, table, cell[:20]) and "a.png" not in message


@pytest.mark.slow
def test_a_report_shows_no_image_from_outside_the_folder_of_a_table(cli, tmp_path):
    sides = {"set/in.png": 20, "geneval/0/samples/0.png": 24, "out.png": 28}
    for name, side in sides.items():
        save(noise(name, side), Path(name))
    outside = ["../out.png", str(tmp_path / "out.png")]
    cells = ["in.png", "/old/0/samples/0.png", *outside]
    save(noise(0, 30), Path("set/0/samples/0.png"))
    write_table("set/t.csv", [{"image": x, "prompt": "a vet", "gender": "male"} for x in cells])
    # GenEval's results are looked for by the end of their path, since the folder may have moved.
    case = {"tag": "single_object", "include": [{"class": "cat", "count": 1}], "prompt": "a cat"}
    results = [
        {"filename": cell, "tag": "single_object", "correct": False, "metadata": case}
        for cell in ("/old/0/samples/0.png", *outside, "a" * 5000)
    ]
    write("geneval/results.jsonl", "\n".join(map(json.dumps, results)))
    succeeds(cli, "report", "set/t.csv", "geneval", "--out", "page.html")
    assert {image.width for image in embedded(Path("page.html").read_text())} == {20, 24}
