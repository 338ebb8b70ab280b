import random

import httpx
import pytest

from stoker.api.multipart import Form


def read_form(files, piece_bytes, boundary="boundary"):
    headers = {"content-type": f"multipart/form-data; boundary={boundary}"}
    request = httpx.Request("POST", "http://localhost", files=files, data={"prompt": "Grüße"}, headers=headers)
    form, body = Form(request.headers["content-type"]), request.read()
    for start in range(0, len(body), piece_bytes):
        form.write(body[start : start + piece_bytes])
    form.finish()
    return form


@pytest.mark.parametrize(("size", "piece_bytes"), [(300, 1), (300, 7), (3 << 20, 65_537)])
def test_the_parts_do_not_depend_on_how_the_body_arrives(size, piece_bytes):
    content = (
        b"\r\n--boundaryx\r\n--boundary-x\r\n--boundary\rx\r\n--bound" + random.Random(0).randbytes(size) + b"\r\n-"
    )
    files = {"file": ("a b.wav", content), "last": ("empty", b"")}
    form = read_form(files, piece_bytes)
    assert [(part.name, part.filename, b"".join(part.pieces())) for part in form.parts] == [
        ("prompt", None, "Grüße".encode()),
        ("file", "a b.wav", content),
        ("last", "empty", b""),
    ]
    assert form.digest() == read_form(files, 1 << 30, "other").digest()
    assert form.digest() != read_form(files | {"file": ("a b.wav", content[::-1])}, 1 << 30).digest()


def test_readers_of_a_part_stay_within_it_and_apart():
    part = read_form({"file": b"0123456789", "next": b"abc"}, 100).parts[1]
    first, second = part.open(), part.open()
    assert (first.seek(-3, 2), second.read(2), first.read(100), second.tell()) == (7, b"01", b"789", 2)
    assert (first.seek(11), first.read(), second.read()) == (11, b"", b"23456789")
