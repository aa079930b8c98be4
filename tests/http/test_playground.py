"""The playground, in headless Chromium."""

import base64
import io
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from tests.support import services
from tests.support.checks import LORA, wait_until_idle
from tests.support.web import png

expect.set_options(timeout=30_000)
# Markup, and whatever a shell or Python would act on.
AWKWARD = "<img src=x onerror=alert(1)> 'a' \"b\" $(touch made) `touch made` \\ ü\nline two"


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=services.program("chromium"))


@pytest.fixture
def tab(browser):
    """A script's error, a breach of the page's own policy, or a request to elsewhere fails the test."""
    with browser.new_context() as context:
        page, problems = context.new_page(), []
        page.on("pageerror", problems.append)
        page.on("console", lambda message: "Content Security Policy" in message.text and problems.append(message.text))
        ours = re.compile(r"(blob:)?http://127\.0\.0\.1:|data:")
        page.on("request", lambda request: ours.match(request.url) or problems.append(request.url))
        yield page
        assert problems == []


@pytest.fixture
def page(tab, web):
    tab.goto(f"http://{web.http_address}/")
    expect(tab.get_by_role("option", name="style")).to_be_attached()
    return tab


def fill(page, **values):
    for name, value in {"prompt": "a red circle", "num_inference_steps": 4, **values}.items():
        page.fill(f"#{name}-input", str(value))


def pictures(page, count):
    """Once that many are finished."""
    expect(page.get_by_role("link", name="Save")).to_have_count(count)
    sources = page.locator("#results img").evaluate_all("images => images.map(image => image.src)")
    return [np.asarray(Image.open(io.BytesIO(base64.b64decode(source.partition(",")[2])))) for source in sources]


def run(page, count):
    page.get_by_role("button", name="Run").click()
    return pictures(page, count)


def repeat(page, folder, environment=None):
    """The pixels that the page's curl gives, and those that its Python saves."""
    how = {"cwd": folder, "env": os.environ | (environment or {}), "text": True}
    services.program("curl")
    replies = subprocess.check_output(["sh", "-c", page.inner_text("#code")], **how)
    files = [io.BytesIO(base64.b64decode(text)) for text in re.findall(r'"b64_json": "([^"]+)"', replies)]
    page.get_by_text("Python", exact=True).click()
    subprocess.run([sys.executable, "-c", page.inner_text("#code")], check=True, **how)
    saved = [*sorted(folder.glob("base-*.png")), *sorted(folder.glob("adapter-*.png"))]
    return [[np.asarray(Image.open(file)) for file in group] for group in (files, saved)]


def test_the_controls_come_from_the_capabilities_and_work_by_keyboard(page, grpc_client):
    expect(page.get_by_label("Width")).to_have_attribute("placeholder", "64")
    expect(page.locator("#description")).to_have_text(grpc_client.capabilities().description)
    assert page.get_by_label("True CFG").count() == 1 and page.locator("#guidance_scale-input").count() == 0
    for key in ["a blue square", "Tab", "Tab", "48", "Tab", "Tab", "4", "Tab", "Tab", str(2**63 - 1), "Enter"]:
        (page.keyboard.press if key[0].isupper() else page.keyboard.type)(key)
    expected = grpc_client.generate("a blue square", width=48, num_inference_steps=4, seed=2**63 - 1)
    np.testing.assert_array_equal(pictures(page, 1), expected.pixels)
    expect(page.locator(".seed")).to_have_text(f"seed {2**63 - 1}")


def test_previews_show_as_the_picture_forms_and_escape_stops_the_request(page, grpc_client):
    page.get_by_text("More settings").click()
    fill(page, num_inference_steps=200, extra_args=json.dumps({"fault": "slow"}))
    page.keyboard.press("Control+Enter")
    expect(page.get_by_alt_text("Preview at step")).to_be_visible()
    expect(page.get_by_role("status")).to_contain_text("of 200")
    page.keyboard.press("Escape")
    expect(page.get_by_role("status")).to_have_text("Stopped")
    wait_until_idle(grpc_client)


def test_an_adapter_stands_beside_the_base_model_names_stay_text_and_the_code_repeats_it(
    tab, web, grpc_client, tmp_path
):
    name = AWKWARD.replace("\n", " ")
    grpc_client.load_adapter(name, LORA)
    try:
        tab.goto(f"http://{web.http_address}/")
        tab.get_by_label("Adapter").select_option(name)
        fill(tab, prompt=AWKWARD, n=2, lora_scale=".5")
        shown = run(tab, 4)
        seeds = [int(text.split()[1]) for text in tab.locator(".seed").all_inner_texts()]
        same = {"seeds": seeds[:2], "num_inference_steps": 4}
        base = grpc_client.generate(AWKWARD, **same).pixels
        adapted = grpc_client.generate(AWKWARD, adapter=name, lora_scale=0.5, **same).pixels
        assert seeds[:2] == seeds[2:] and not np.array_equal(base, adapted)
        np.testing.assert_array_equal(shown, [*base, *adapted])
        assert tab.locator("#results h2").all_text_contents() == ["demo", f"+ {name}"]
        assert tab.locator("img[src=x]").count() == 0
        np.testing.assert_array_equal(repeat(tab, tmp_path), [shown, shown])
        assert not (tmp_path / "made").exists()
    finally:
        grpc_client.unload_adapter(name)
    tab.get_by_role("button", name="Run").click()
    expect(tab.get_by_label("Adapter")).to_have_accessible_description(re.compile("is not the model or a loaded"))


def test_a_rollouts_group_fits_a_phone(page, grpc_client):
    page.set_viewport_size({"width": 340, "height": 700})
    page.get_by_text("Rollout", exact=True).click()
    fill(page, seed=3, sde_window_size=2)
    expected = grpc_client.rollout(
        "a red circle", seed=3, num_inference_steps=4, sde_window_size=2, num_outputs_per_prompt=8
    )
    np.testing.assert_array_equal(run(page, 8), expected.pixels)
    lines = ["log-probs " + ", ".join(f"{value:.3f}" for value in row) for row in expected.all_log_probs]
    assert page.locator(".log-probs").all_inner_texts() == lines
    expect(page.locator("#results img").first).to_be_in_viewport()
    assert page.evaluate("document.documentElement.scrollWidth") <= 340


def test_a_result_is_edited_under_a_mask_and_the_code_repeats_it(page, grpc_client, tmp_path):
    fill(page, seed=5)
    (first,) = run(page, 1)
    with page.expect_download() as saved:
        page.get_by_role("link", name="Save").click()
    saved.value.save_as(source := tmp_path / saved.value.suggested_filename)
    (mask := tmp_path / 'my "mask"; it\'s, $HOME.png').write_bytes(png(255 * np.tri(64)))
    page.get_by_role("button", name="Edit").click()
    page.get_by_label("Mask").set_input_files(mask)
    fill(page, prompt=AWKWARD, strength=1)
    page.get_by_role("button", name="Run").click()
    expect(page.locator("#code")).to_contain_text("images/edits")
    expected = grpc_client.generate(AWKWARD, image=first, mask_image=mask, strength=1, seed=5, num_inference_steps=4)
    np.testing.assert_array_equal(Image.open(source), first)
    np.testing.assert_array_equal([pictures(page, 1), *repeat(page, tmp_path)], [expected.pixels] * 3)


def test_an_error_stands_beside_its_field_and_the_last_pictures_stay(page):
    fill(page)
    before = run(page, 1)
    page.get_by_text("More settings").click()
    fill(page, flow_shift="<b>much</b>")
    page.get_by_text("More settings").click()
    for name, words in (("flow_shift", "takes numbers, not '<b>much</b>'"), ("width", "multiple of 16")):
        page.get_by_role("button", name="Run").click()
        field = page.locator(f"#{name}-input")
        expect(field).to_have_accessible_description(re.compile(words))
        expect(field).to_be_focused()
        assert page.locator("[aria-invalid]").count() == 1
        fill(page, flow_shift="", width=65)
    np.testing.assert_array_equal(pictures(page, 1), before)


def test_it_asks_for_the_token_and_keeps_it_out_of_the_code(tab, web, running, tmp_path):
    front = running.start("flowtick.http", f"--gateway={web.address}", "--token=s3cret")
    tab.goto(f"http://{front.address}/")
    tab.get_by_label("This server needs its token").fill("wrong ü")
    tab.keyboard.press("Enter")
    expect(tab.get_by_role("alert")).to_have_text("That is not its token.")
    tab.get_by_label("This server needs its token").fill("s3cret")
    tab.keyboard.press("Enter")
    fill(tab)
    shown = run(tab, 1)
    assert "s3cret" not in tab.inner_text("body")
    np.testing.assert_array_equal(repeat(tab, tmp_path, {"FLOWTICK_TOKEN": "s3cret"}), [shown, shown])
    front.stop()
    tab.get_by_role("button", name="Run").click()
    expect(tab.locator("#request-error")).to_contain_text("cannot be reached")


def test_a_page_of_another_site_cannot_send_a_request(tab, web):
    form = f'<form method=post enctype=multipart/form-data action="http://{web.http_address}/v1/images/edits">'

    class OtherSite(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            self.wfile.write(f"{form}<input name=prompt value=a><button>Send</button></form>".encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), OtherSite) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        tab.goto(f"http://127.0.0.1:{server.server_port}/")
        server.shutdown()
    with tab.expect_response("**/v1/images/edits") as sent:
        tab.get_by_role("button").click()
    assert sent.value.status == 403
