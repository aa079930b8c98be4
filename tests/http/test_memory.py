"""The HTTP server's memory stays within twice --max-queue-bytes above idle. The kernel reports its peak."""

import base64
import contextlib
import http.client
import io
import json
import re
import socket
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import flowtick
from flowtick.http.json_limits import JsonMeter
from flowtick.media import mp4
from flowtick.service.channels import split
from tests.support.checks import eventually
from tests.support.web import EDITS, GENERATIONS, call, png

pytestmark = pytest.mark.slow
MIB = 2**20
LIMIT = 64 * MIB


@pytest.fixture
def gateway(scripted):
    return scripted[0]


@pytest.fixture
def address(scripted):
    return scripted[1].address


@pytest.fixture
def sdk(address):
    with openai.OpenAI(base_url=f"http://{address}/v1", api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture
def bounded(scripted, gateway, address):
    """Sets the limit, and fails the test if the server has ever held twice that, or still has bytes reserved."""
    gateway.served.limits["max_queue_bytes"] = LIMIT
    assert call(address, GENERATIONS, {"prompt": "a"})[0] == 200
    gateway.requests.clear()
    idle = resident(scripted[1], "VmRSS")
    yield
    growth = resident(scripted[1], "VmHWM") - idle
    print(f"the HTTP server grew by {growth / MIB:.0f} MiB")
    assert growth < 2 * LIMIT
    eventually(lambda: reserved(address) == 0)
    assert "Traceback" not in scripted[1].log


def resident(server, figure):
    return 1024 * int(re.search(rf"{figure}:\s*(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1])


def reserved(address):
    return call(address, "/v1/status")[1]["reserved_bytes"]


def noise(side):
    return png(np.random.default_rng(0).integers(0, 256, (side, side, 3)))


def transparent(width, height, rows=None):
    """An RGBA PNG, written without holding its pixels. With fewer `rows`, it is cut short."""

    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    packer = zlib.compressobj(1)
    pixels = b"".join(packer.compress(bytes(1 + 4 * width)) for _ in range(height if rows is None else rows))
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 6, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", pixels + packer.flush()) + chunk(b"IEND", b"")


def url(file):
    return "data:;base64," + base64.b64encode(file).decode()


def send_unread(stack, address, body):
    """The connection of a caller who reads nothing, and whose system takes little in its place."""
    connection = stack.enter_context(contextlib.closing(http.client.HTTPConnection(address)))
    connection.sock = socket.socket()
    connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
    connection.sock.connect(split(address))
    connection.request("POST", GENERATIONS, json.dumps(body), {"Content-Type": "application/json"})
    return connection


@pytest.mark.parametrize("stream", [False, True])
def test_unread_replies_are_counted_before_the_model_makes_them(bounded, gateway, address, stream):
    gateway.file = noise(1448)  # 6 MiB
    with contextlib.ExitStack() as stack:
        body = {"prompt": "a", "size": "1448x1448", "stream": stream}
        responses = [each.getresponse() for each in [send_unread(stack, address, body) for _ in range(60)]]
        taken = [response for response in responses if response.status == 200]
        assert {response.status for response in responses} == {200, 429}
        assert 8 <= len(taken) == len(gateway.requests) <= 10
        assert 8 * len(gateway.file) < reserved(address) <= LIMIT + MIB
        assert base64.b64encode(gateway.file) in taken[0].read()
    eventually(lambda: call(address, GENERATIONS, {"prompt": "a", "size": "1448x1448"})[0] == 200)


def test_replies_far_larger_than_their_estimates_are_still_bounded(bounded, gateway, address):
    gateway.file = noise(1448)
    with contextlib.ExitStack() as stack:
        for _ in range(60):
            status = send_unread(stack, address, {"prompt": "a", "size": "64x64"}).getresponse().status
        assert status == 429


def test_a_reader_who_falls_behind_misses_previews_and_gets_the_image(bounded, gateway, address):
    gateway.previews = [noise(512)] * 60
    with contextlib.ExitStack() as stack:
        body = {"prompt": "a", "stream": True, "preview_every": 1}
        responses = [send_unread(stack, address, body).getresponse()]
        others = [send_unread(stack, address, body) for _ in range(7)]
        responses += [each.getresponse() for each in others]
        eventually(lambda: reserved(address) > LIMIT // 2)
        text = responses[0].read()
    assert 0 < text.count(b"event: image_generation.partial_image") < 60
    assert text.count(b"event: image_generation.completed") == 1


def test_a_reply_that_could_never_fit_is_refused_before_it_is_made(bounded, gateway, address):
    status, reply = call(address, GENERATIONS, {"prompt": "a", "size": "2048x2048", "n": 8})
    assert status == 413 and "--max-queue-bytes" in reply["error"]["message"] and not gateway.requests


def test_conversions_are_counted(bounded, gateway, address):
    gateway.file = noise(1200)
    body = {"prompt": "a", "size": "1200x1200", "output_format": "webp", "output_compression": 90}
    with ThreadPoolExecutor(8) as threads:
        assert set(threads.map(lambda _: call(address, GENERATIONS, body)[0], range(8))) == {200, 429}


@pytest.mark.parametrize("field", ["mask", "image"])
def test_masks_are_counted_before_they_are_decoded(bounded, gateway, address, field):
    def send(file):
        return call(address, EDITS, {"prompt": "a", "image": url(png([[0]])), field: url(file)})

    with ThreadPoolExecutor(12) as threads:
        for status, reply in threads.map(send, [transparent(8000, 8000)] * 3):
            assert (status, reply["error"]["param"]) == (413, field)
            assert "--max-queue-bytes" in reply["error"]["message"]
        statuses = {status for status, _ in threads.map(send, [transparent(1900, 1900)] * 12)}
    assert {200} <= statuses <= {200, 429}
    mask = Image.open(io.BytesIO(gateway.requests[0].mask_image))
    assert (mask.mode, mask.size, mask.getextrema()) == ("L", (1900, 1900), (255, 255))


@pytest.mark.parametrize(
    ("size", "limit"),
    [((32_000_000, 1), "200 to 1"), ((1, 32_000_000), "200 to 1"), ((9000, 9000), "--max-image-pixels")],
)
def test_a_mask_of_absurd_size_is_refused_from_its_header(bounded, address, size, limit):
    body = {"prompt": "a", "image": url(png([[0]])), "mask": url(transparent(*size, rows=0))}
    status, reply = call(address, EDITS, body)
    assert status == 400 and limit in reply["error"]["message"]


def test_an_icon_cannot_hide_a_large_image_behind_a_small_header(bounded, address):
    inner = transparent(8000, 8000)
    icon = struct.pack("<HHHBBBBHHII", 0, 1, 1, 16, 16, 0, 0, 1, 32, len(inner), 22) + inner
    assert call(address, EDITS, {"prompt": "a", "image": url(png([[0]])), "mask": url(icon)})[0] in (400, 413)


def in_a_form(value):
    return b'--cut\r\nContent-Disposition: form-data; name="seeds"\r\n\r\n%s\r\n--cut--' % value


@pytest.mark.parametrize("form", [False, True], ids=["json", "form"])
@pytest.mark.parametrize(
    ("item", "limit"),
    [(b"[],", "4096 lists and objects"), (b"[", "40 levels"), (b"1,", "--max-prompt-bytes")],
)
def test_json_of_absurd_structure_is_refused_before_the_rest_of_it_is_sent(address, item, limit, form):
    start = b"[" + item * (2**20 + 2**17)
    with contextlib.closing(http.client.HTTPConnection(address)) as connection:
        kind = "multipart/form-data; boundary=cut" if form else "application/json"
        body = in_a_form(start) if form else b'{"seeds": ' + start
        connection.request("POST", EDITS, body, {"Content-Type": kind, "Content-Length": str(30 * MIB)})
        response = connection.getresponse()
        assert response.status == 400 and limit in json.load(response)["error"]["message"]


@pytest.mark.parametrize(
    "make",
    [
        lambda: b'{"seeds": [' + b"[]," * 10_000_000 + b"[]]}",
        lambda: b'{"seeds": [' + b'"ab",' * 500_000 + b"1]}",
        lambda: b'{"prompt": "\\ud83d\\ude00' + b"a" * 20 * MIB + b'"}',
        lambda: '{"prompt": "😀'.encode() + b"a" * 6 * MIB + b'"}',
        lambda: b'{"image": "' + b"a" * 20 * MIB + b'"}',
        lambda: b'{"prompt": "' + b"a" * 20 * MIB,
    ],
    ids=["empty lists", "short strings", "an escaped emoji", "an emoji", "no data URL", "cut short"],
)
def test_parsed_json_is_counted_and_freed_when_it_is_refused(bounded, address, make):
    body = make()
    with ThreadPoolExecutor(3) as threads:
        assert set(threads.map(lambda _: call(address, EDITS, body)[0], range(12))) <= {400, 413, 429}


@pytest.mark.parametrize("form", [False, True], ids=["json", "form"])
def test_the_largest_bodies_that_fit_are_served_one_after_another(bounded, gateway, sdk, form):
    file = png([[0]]) + bytes((20 if form else 15) * MIB)
    for _ in range(8):
        sdk.images.edit(prompt="a", **({"image": file} if form else {"images": [{"image_url": url(file)}]}))
        assert gateway.requests.pop().image == [file]


def test_bodies_are_counted_as_they_arrive(bounded, address):
    padded = b'{"prompt": "a"}' + b" " * 12 * MIB
    with socket.create_connection(split(address)) as slow:
        head = f"POST {GENERATIONS} HTTP/1.1\r\nHost: {address}\r\nContent-Type: application/json\r\n"
        slow.sendall(f"{head}Content-Length: {13 * MIB}\r\n\r\n".encode() + padded)
        eventually(lambda: reserved(address) > LIMIT // 2)
        assert call(address, GENERATIONS, padded)[0] == 429
    eventually(lambda: call(address, GENERATIONS, padded)[0] == 200)


@pytest.mark.parametrize("size", [(8660, 5774), (16000, 1200)], ids=["50 megapixels", "a panorama"])
def test_the_default_limits_take_a_large_photo_with_its_mask(gateway, sdk, size):
    Image.new("L", size).save(photo := io.BytesIO(), "JPEG")
    sdk.images.edit(prompt="a", image=photo.getvalue(), mask=transparent(*size))
    mask = Image.open(io.BytesIO(gateway.requests[0].mask_image))
    assert mask.width / mask.height == pytest.approx(size[0] / size[1], rel=0.01)
    assert size[0] * size[1] + mask.width * mask.height <= gateway.served.limits["max_image_pixels"]


def test_a_small_limit_takes_a_large_photo_and_a_long_clip(bounded, gateway, sdk):
    Image.new("L", (8660, 5774)).save(photo := io.BytesIO(), "JPEG")
    gateway.animate_images()
    gateway.file = mp4.encode(np.zeros((1, 16, 16, 3), np.uint8), 24)
    own = {"num_frames": 121}
    assert sdk.images.edit(
        prompt="a", image=photo.getvalue(), size="1280x720", output_format="mp4", extra_body=own
    ).data


TEXTS = st.text('\\"[]{},:aü', max_size=6)
DOCUMENTS = st.recursive(TEXTS | st.integers(), lambda inner: st.lists(inner) | st.dictionaries(TEXTS, inner))


def separators(value):
    """How many commas and colons its JSON has outside strings."""
    if isinstance(value, dict):
        return len(value) + separators(list(value.values()))
    if isinstance(value, list):
        return max(len(value) - 1, 0) + sum(map(separators, value))
    return 0


@given(document=DOCUMENTS, piece=st.integers(1, 9))
def test_only_json_outside_strings_is_counted_wherever_the_pieces_are_cut(document, piece):
    text = json.dumps([document, 0]).encode()

    def feed(max_values):
        meter = JsonMeter(max_values)
        for start in range(0, len(text), piece):
            meter.feed("body", text[start : start + piece])

    feed(separators(document) + 1)
    with pytest.raises(flowtick.Error, match="JSON values"):
        feed(separators(document))
