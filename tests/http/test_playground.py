"""The playground, in headless Chromium."""

import csv
import io
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import openai
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

import flowtick
from flowtick.media import mp4
from tests.support import forks, services
from tests.support.checks import LORA, eventually, wait_until_idle
from tests.support.families import FAMILIES, random_image
from tests.support.web import data, png

pytestmark = pytest.mark.slow
expect.set_options(timeout=30_000)
# Markup, and whatever a shell or Python would act on.
AWKWARD = "<img src=x onerror=alert(1)> 'a' \"b\" $(touch made) `touch made` \\ ü\nline two"
SLOW = {"num_inference_steps": 200, "extra_args": json.dumps({"fault": "slow"})}
CLIP = {"width": 48, "height": 32, "num_frames": 9, "num_inference_steps": 4, "seed": 5}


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


def visit(tab, address):
    tab.goto(f"http://{address}/")
    expect(tab.locator("#prompt-input")).to_be_focused()
    return tab


@pytest.fixture
def page(tab, web):
    return visit(tab, web.http_address)


def control(page, name):
    return page.locator(f"#{name}-input")


def fill(page, **values):
    page.locator("#more").evaluate("details => details.open = true")
    for name, value in {"prompt": "a red circle", "num_inference_steps": 4, **values}.items():
        control(page, name).fill(str(value))
    page.locator("#more").evaluate("details => details.open = false")


def choose_mode(page, name):
    page.locator("#modes").get_by_text(name, exact=True).click()


def press_run(page):
    page.locator("#run").click()


def saved(page):
    """The files of the results on show, by name, as their links save them."""
    files = {}
    for link in page.locator("#shown").get_by_role("link", name="Save").all():
        with page.expect_download() as download:
            link.click()
        assert download.value.suggested_filename not in files
        files[download.value.suggested_filename] = Path(download.value.path()).read_bytes()
    return files


def run(page):
    """Runs the form, and returns the files."""
    runs = page.locator("#runs button")
    before = runs.count()
    press_run(page)
    expect(runs).to_have_count(before + 1)
    return saved(page)


def pixels(files):
    return [np.asarray(Image.open(io.BytesIO(file))) for file in files.values()]


def facts(page):
    return page.locator("#shown .facts").last.get_by_role("listitem").all_inner_texts()


def expect_error(page, name, pattern):
    expect(control(page, name)).to_have_accessible_description(re.compile(pattern))
    expect(control(page, name)).to_be_focused()
    assert page.locator("[aria-invalid]").count() == 1


def assert_code_writes(page, files, inputs=(), environment=None):
    """Each snippet, run as pasted in a folder that holds only the user's own inputs, writes these files."""
    services.program("curl"), services.program("jq")
    for language, interpreter in (("curl", "sh"), ("Python", sys.executable)):
        page.locator("#languages").get_by_text(language, exact=True).click()
        with tempfile.TemporaryDirectory() as folder:
            for path in inputs:
                shutil.copy(path, folder)
            command = [interpreter, "-c", page.inner_text("#code")]
            subprocess.run(command, check=True, cwd=folder, env=os.environ | (environment or {}))
            assert files and {name: Path(folder, name).read_bytes() for name in files} == files
            assert not Path(folder, "made").exists()


def test_the_controls_come_from_the_capabilities_and_work_by_keyboard(page, grpc_client):
    expect(page.get_by_label("Width")).to_have_attribute("placeholder", "64")
    expect(page.locator("#description")).to_have_text(grpc_client.capabilities().description)
    assert page.get_by_label("True CFG").count() == 1 and control(page, "guidance_scale").count() == 0
    for key in ["a blue square", "Tab", "Tab", "48", "Tab", "Tab", "4", "Tab", "Tab", str(2**63 - 1), "Enter"]:
        (page.keyboard.press if key[0].isupper() else page.keyboard.type)(key)
    expect(page.locator("#shown .name")).to_have_text(f"seed {2**63 - 1}")
    expected = grpc_client.generate("a blue square", width=48, num_inference_steps=4, seed=2**63 - 1)
    np.testing.assert_array_equal(pixels(saved(page)), expected.pixels)
    assert {"48 × 64", "4 steps", "euler"} <= set(facts(page))


def test_previews_show_as_the_image_forms_and_stopping_keeps_the_last_result(page, grpc_client):
    fill(page)
    before = run(page)
    fill(page, **SLOW)
    page.keyboard.press("Control+Enter")
    expect(page.get_by_alt_text("Preview at step")).to_be_visible()
    expect(page.locator("#live .status")).to_contain_text("of 200")
    page.keyboard.press("Escape")
    expect(page.locator("#live .status")).to_have_text("Stopped")
    wait_until_idle(grpc_client)
    assert saved(page) == before


def test_stop_stays_in_reach_on_a_phone(page, grpc_client):
    page.set_viewport_size({"width": 390, "height": 720})
    fill(page, **SLOW, num_outputs_per_prompt=8)
    press_run(page)
    expect(page.locator("#live .status")).to_be_in_viewport()
    for top in (0, 10**6):
        page.evaluate("top => scrollTo(0, top)", top)
        expect(page.get_by_role("button", name="Stop")).to_be_in_viewport(ratio=1)
    page.get_by_role("button", name="Stop").click()
    wait_until_idle(grpc_client)


def test_an_adapter_stands_beside_the_base_model_names_stay_text_and_the_code_repeats_it(page, grpc_client):
    name = AWKWARD.replace("\n", " ")
    version = grpc_client.load_adapter(name, LORA)
    try:
        page.get_by_label("Adapter", exact=True).select_option(name)
        fill(page, prompt=AWKWARD, num_outputs_per_prompt=2, lora_scale=".5")
        files = run(page)
        seeds = [int(text.split()[-1]) for text in page.locator("#shown .name").all_inner_texts()]
        same = {"seeds": seeds[:2], "num_inference_steps": 4}
        base = grpc_client.generate(AWKWARD, **same).pixels
        adapted = grpc_client.generate(AWKWARD, adapter=name, lora_scale=0.5, **same).pixels
        assert seeds[:2] == seeds[2:] and not np.array_equal(base, adapted)
        np.testing.assert_array_equal(pixels(files), [*base, *adapted])
        assert [f"_v{version}_" in name for name in files] == [False, False, True, True]
        assert page.locator("#results h2").all_text_contents() == ["demo", f"demo + {name}"]
        assert {f"adapter version {version}", "scale 0.5"} <= set(facts(page))
        assert page.locator("img[src=x]").count() == 0
        assert_code_writes(page, files)
    finally:
        grpc_client.unload_adapter(name)
    press_run(page)
    expect_error(page, "adapter", "no longer loaded")
    expect(page.get_by_role("option", name="(not loaded)")).to_be_attached()
    assert saved(page) == files and "Failed" not in page.inner_text("#results")


def test_a_tree_shows_its_shared_moves_and_its_log_probs_export_with_every_digit(page, grpc_client):
    page.set_viewport_size({"width": 340, "height": 700})
    choose_mode(page, "Rollout")
    fill(page, seed=3, sde_branches="2 2 2")
    tree = {"sde_window_size": 3, "sde_branches": [2, 2, 2]}
    expected = grpc_client.rollout("a red circle", seed=3, num_inference_steps=4, **tree)
    np.testing.assert_array_equal(pixels(run(page)), expected.pixels)
    rows = page.locator(".moves tbody tr").evaluate_all(
        "rows => rows.map(row => [...row.querySelectorAll('td')].map(cell => [cell.rowSpan, +cell.innerText]))"
    )
    assert [[span for span, _ in row] for row in rows] == [[4, 2, 1], [1], [2, 1], [1]] * 2
    for row, log_probs in zip(rows, expected.all_log_probs, strict=True):
        np.testing.assert_allclose([value for _, value in row], log_probs[-len(row) :], atol=1e-6)
    with page.expect_download() as download:
        page.get_by_role("link", name="Export CSV").click()
    table = list(csv.DictReader(Path(download.value.path()).read_text().splitlines()))
    assert [float(row["log_prob"]) for row in table] == expected.all_log_probs.ravel().tolist()
    assert [int(row["node"]) for row in table] == expected.nodes.ravel().tolist()

    fill(page, sde_branches="", num_inference_steps=25, num_outputs_per_prompt=1)
    run(page)
    expect(page.locator(".moves td")).to_have_count(24)
    assert page.evaluate("document.documentElement.scrollWidth") <= 340


def test_a_result_is_edited_under_a_mask_and_the_code_makes_its_input_again(page, grpc_client, tmp_path):
    fill(page, seed=5)
    first = run(page)
    (mask := tmp_path / 'my "mask"; it\'s, $HOME.png').write_bytes(png(255 * np.tri(64)))
    page.locator("#shown").get_by_role("button", name="Edit").click()
    control(page, "mask_image").set_input_files(mask)
    fill(page, prompt=AWKWARD, strength=1, extra_args='{"fault": ""}')
    edited = run(page)
    own = {"mask_image": mask, "strength": 1, "seed": 5, "num_inference_steps": 4}
    np.testing.assert_array_equal(pixels(edited), grpc_client.generate(AWKWARD, image=pixels(first), **own).pixels)
    assert page.locator("#needs a").all_inner_texts() == [mask.name]
    assert_code_writes(page, first | edited, [mask])
    page.locator("#runs button").last.click()
    assert saved(page) == first


def test_empty_controls_show_the_defaults_that_depend_on_the_mode_and_the_mask(tab, scripted, tmp_path):
    gateway, server = scripted
    gateway.served.methods.append("rollout")
    gateway.served.parameters.extend(["negative_prompt", "strength"])
    gateway.served.guidance.negative_prompt = "blurry"
    gateway.served.input_images.defaults.strength = 0.6
    page = visit(tab, server.address)
    expect(control(page, "negative_prompt")).to_have_attribute("placeholder", "blurry")
    choose_mode(page, "Rollout")
    expect(control(page, "negative_prompt")).to_have_attribute("placeholder", "none")
    choose_mode(page, "Edit")
    expect(control(page, "strength")).to_have_attribute("placeholder", "0.6")
    (mask := tmp_path / "mask.png").write_bytes(png(255 * np.tri(64)))
    control(page, "mask_image").set_input_files(mask)
    expect(control(page, "strength")).to_have_attribute("placeholder", "1")


def test_the_base_model_of_a_comparison_runs_without_the_servers_default_adapter(tab, grpc_client, tmp_path):
    random_image(64, 64).save(photo := tmp_path / "photo.png")
    flags = {"device": "cpu", "threads": 1, "adapter": {"style": LORA}, "default": {"adapter": "style"}}
    with flowtick.serve(http_port=0, **flags) as stack:
        page = visit(tab, stack.http_address)
        page.get_by_label("Adapter", exact=True).select_option("style")
        choose_mode(page, "Edit")
        control(page, "image").set_input_files(photo)
        fill(page, seed=1)
        files = run(page)
        assert page.locator("#results h2").all_text_contents() == ["demo", "demo + style"]
        assert_code_writes(page, files, [photo])
    same = {"prompt": "a red circle", "image": photo, "seed": 1, "num_inference_steps": 4}
    expected = [grpc_client.generate(**same, adapter=adapter).pixels[0] for adapter in (None, "style")]
    assert not np.array_equal(*expected)
    np.testing.assert_array_equal(pixels(files), expected)


def test_errors_name_the_pages_controls_and_files_and_the_last_result_stays(page, tmp_path):
    fill(page)
    before = run(page)
    for values, name, pattern in [
        ({"prompt": ""}, "prompt", "^Write a prompt"),
        ({"flow_shift": "<b>sde_steps</b>"}, "flow_shift", "takes numbers, not '<b>sde_steps</b>'"),
        ({"flow_shift": "", "width": 65}, "width", "multiple of 16"),
    ]:
        fill(page, **values)
        press_run(page)
        expect_error(page, name, pattern)
    choose_mode(page, "Rollout")
    fill(page, width="", sde_branches="2 2 2", sde_window_size=2)
    press_run(page)
    expect_error(page, "sde_branches", "^[^_]*“Noisy steps”[^_]*$")
    choose_mode(page, "Edit")
    press_run(page)
    expect_error(page, "image", "^Choose an image")
    for name, content in (("notes.png", b"text"), ("cut short.png", next(iter(before.values()))[:-200])):
        (tmp_path / name).write_bytes(content)
        control(page, "image").set_input_files(tmp_path / name)
        press_run(page)
        expect_error(page, "image", f"^{name} cannot be")
    choose_mode(page, "Generate")
    fill(page, extra_args='{"fault": "raise"}')
    press_run(page)
    expect(page.locator("#live .status")).to_have_text("Failed")
    expect(page.locator("#request-error")).not_to_be_empty()
    assert saved(page) == before


def expect_to_play(page, width):
    """The clip's time moves on, and Chromium has decoded frames of it."""
    video = page.locator("#shown video").first
    expect(video).to_have_js_property("videoWidth", width)
    played = "video => new Promise(done => video.ontimeupdate = () => video.currentTime > 0 && done())"
    video.evaluate(played)
    assert video.evaluate("video => video.getVideoPlaybackQuality().totalVideoFrames") > 1
    return video


def test_a_clip_plays_and_saves_and_the_labels_say_what_ran(tab, wan):
    stack, client = wan
    page = visit(tab, stack.http_address)
    fill(page, **CLIP, fps=8, num_outputs_per_prompt=2)
    files = run(page)
    assert expect_to_play(page, 48).evaluate("video => video.duration") == pytest.approx(9 / 8, abs=0.01)
    expected = client.generate("a red circle", **CLIP, fps=8, num_outputs_per_prompt=2, output_type="mp4")
    np.testing.assert_array_equal([mp4.decode(file) for file in files.values()], expected.pixels)
    assert all(name.endswith(".mp4") for name in files)
    assert {"9 frames at 8 fps", "unipc"} <= set(facts(page))
    assert_code_writes(page, files)

    choose_mode(page, "Rollout")
    expect(control(page, "solver").locator(":checked")).to_have_text("euler")
    version = client.update_weights({"transformer.proj_out.bias": np.zeros(16, np.float32)})
    expect(page.locator("#pipeline")).to_contain_text(f"weights updated at version {version}")
    assert len(run(page)) == 2
    expect(page.locator("#runs video").first).to_have_js_property("videoWidth", 48)
    assert {"euler", f"weights version {version}"} <= set(facts(page)) and "unipc" not in facts(page)


def test_a_clip_with_sound_plays_aloud_and_saves_as_one_file(tab, tmp_path):
    folder = FAMILIES["ltx 2.3"].write(tmp_path / "model")
    with forks.serve(folder, device="cpu", threads=1, http_port=0) as stack, flowtick.Client(stack.address) as client:
        page = visit(tab, stack.http_address)
        asked = CLIP | {"fps": 8, "audio_guidance_scale": 5, "max_sequence_length": 128}
        fill(page, **asked)
        (file,) = run(page).values()
        assert [file] == client.generate("a red circle", **asked, output_type="mp4").mp4
        page.locator("#shown video").evaluate("video => video.play()")
        audible = "video => !video.muted && video.currentTime > 0.3 && video.webkitAudioDecodedByteCount > 0"
        eventually(lambda: page.locator("#shown video").evaluate(audible))


def test_a_clip_over_the_api_holds_its_settings_only_with_metadata(wan):
    stack, client = wan
    options = {"api_key": "none", "_strict_response_validation": True}
    own = {name: value for name, value in CLIP.items() if name not in ("width", "height")}
    asked = {"prompt": "a secret circle", "size": "48x32", "output_format": "mp4"}
    with openai.OpenAI(base_url=f"http://{stack.http_address}/v1", **options) as sdk:
        reply = sdk.images.generate(**asked, extra_body=own)
        (tagged,) = sdk.images.generate(**asked, extra_body=own | {"metadata": True}).data
        frames = sdk.images.generate(prompt="a", size="48x32", n=2, extra_body=own).data
    (plain,) = reply.data
    assert (reply.size, plain.media_type) == ("48x32", "video/mp4")
    assert [data(tagged)] == client.generate("a secret circle", **CLIP, output_type="mp4", metadata=True).mp4
    assert b"secret" in data(tagged) and b"secret" not in data(plain) and b"seeds" not in data(plain)
    np.testing.assert_array_equal(mp4.decode(data(plain)), mp4.decode(data(tagged)))
    assert [(each.output, each.frame) for each in frames] == [
        (output, frame) for output in (0, 1) for frame in range(9)
    ]


def test_a_model_that_animates_an_image_gets_its_controls_from_its_capabilities(tab, scripted, tmp_path):
    gateway, server = scripted
    gateway.animate_images()
    gateway.file = mp4.encode(np.zeros((9, 64, 64, 3), np.uint8), 16)
    random_image(40, 30).save(photo := tmp_path / "photo.png")
    page = visit(tab, server.address)
    assert page.locator("#modes label:visible").all_inner_texts() == ["From image"]
    assert control(page, "mask_image").count() == 0
    control(page, "image").set_input_files(photo)
    control(page, "prompt").fill("it moves")
    files = run(page)
    expect_to_play(page, 64)
    assert_code_writes(page, files, [photo])
    assert [(sent.output_type, sent.image) for sent in gateway.requests] == [("mp4", [photo.read_bytes()])] * 3


def test_layers_are_numbered_and_stack_on_a_checkerboard(tab, layered, tmp_path):
    stack, client = layered
    random_image(50, 26, mode="RGBA").save(photo := tmp_path / "poster.png")
    page = visit(tab, stack.http_address)
    control(page, "image").set_input_files(photo)
    small = {"resolution": 64, "layers": 3, "num_inference_steps": 2, "seed": 1}
    fill(page, prompt="", **small)
    files = run(page)
    expected = client.generate(image=photo, **small)
    np.testing.assert_array_equal(pixels(files), expected.pixels[0])
    assert [name[-10:] for name in files] == ["layer1.png", "layer2.png", "layer3.png"]
    expect(page.locator(".written bdi")).to_have_text(expected.text)
    expect(page.locator("#shown .frame.checkerboard")).to_have_count(4)
    page.get_by_role("checkbox", name="layer 2").uncheck()
    in_stack = page.locator(".stack img:visible").evaluate_all("images => images.map(image => image.src)")
    assert in_stack == [page.get_by_alt_text(f"Layer {number}").get_attribute("src") for number in (1, 3)]
    assert_code_writes(page, files, [photo])

    choose_mode(page, "Rollout")
    fill(page, **small, num_outputs_per_prompt=2)
    expected = client.rollout("a red circle", image=photo, num_outputs_per_prompt=2, **small)
    np.testing.assert_array_equal(pixels(run(page)), np.concatenate(expected.pixels))
    expect(page.locator(".moves tbody tr")).to_have_count(2)


def test_several_input_images_are_a_list_that_can_be_ordered(tab, editor, tmp_path):
    stack, client = editor
    paths = [tmp_path / name for name in ("cat.png", "hat.png", "bad.png")]
    random_image(50, 26).save(paths[0])
    random_image(40, 43, mode="RGBA").save(paths[1])
    paths[2].write_bytes(b"text")
    page = visit(tab, stack.http_address)
    for path in paths:
        control(page, "image").set_input_files(path)
    fill(page, seed=1, num_inference_steps=2)
    press_run(page)
    expect_error(page, "image", "^bad.png cannot be read")
    page.get_by_role("button", name="Remove bad.png").click()
    page.get_by_role("button", name="Move hat.png up").click()
    files = run(page)
    own = {"image": [paths[1], paths[0]], "seed": 1, "num_inference_steps": 2}
    np.testing.assert_array_equal(pixels(files), client.generate("a red circle", **own).pixels)
    assert_code_writes(page, files, paths[:2])

    choose_mode(page, "Rollout")
    fill(page, num_inference_steps=2, num_outputs_per_prompt=2)
    expected = client.rollout("a red circle", num_outputs_per_prompt=2, **own)
    np.testing.assert_array_equal(pixels(run(page)), expected.pixels)


def test_the_page_follows_a_restart_with_another_model_and_a_new_token(tab, web, wan, running):
    first = running.start("flowtick.http", f"--gateway={web.address}")
    page = visit(tab, first.address)
    fill(page, true_cfg_scale=1)
    before = run(page)
    first.stop()
    expect(page.locator("#notice")).to_contain_text("cannot be reached")
    press_run(page)
    expect(page.locator("#request-error")).to_contain_text("cannot be reached")

    port = first.address.rpartition(":")[2]
    running.start("flowtick.http", f"--gateway={wan[0].address}", "--token=s3cret", f"--port={port}")
    page.get_by_label("This server needs its token").fill("wrong ü")
    page.keyboard.press("Enter")
    expect(page.locator("#gate-error")).to_have_text("That is not its token.")
    page.get_by_label("This server needs its token").fill("s3cret")
    page.keyboard.press("Enter")
    expect(page.locator("#model")).to_have_text(wan[1].capabilities().model)
    expect(page.get_by_label("Frames")).to_be_visible()
    expect(control(page, "prompt")).to_have_value("a red circle")
    expect(control(page, "prompt")).to_be_focused()
    assert control(page, "true_cfg_scale").count() == 0 and page.locator(".error:visible, #notice:visible").count() == 0
    assert saved(page) == before and page.locator("#shown h2").inner_text() == "demo"

    fill(page, **CLIP)
    files = run(page)
    assert "s3cret" not in page.inner_text("body")
    assert_code_writes(page, files, environment={"FLOWTICK_TOKEN": "s3cret"})


def test_a_sleeping_model_is_announced(page, grpc_client):
    grpc_client.sleep()
    try:
        expect(page.locator("#notice")).to_contain_text("asleep")
    finally:
        grpc_client.wake()
    expect(page.locator("#notice")).to_be_hidden()


def test_a_run_says_which_stage_it_waits_for_and_that_it_has_restarted(tab, running):
    encoder, denoiser = running.stages()
    gateway = running.gateway((encoder, denoiser))
    page = visit(tab, running.start("flowtick.http", f"--gateway={gateway.address}").address)
    status = page.locator("#live .status")
    fill(page, **SLOW | {"num_inference_steps": 80})
    encoder.stop()
    press_run(page)
    expect(status).to_have_text("Waiting for the encoder to restart…")
    running.encoder(f"--port={encoder.address.rpartition(':')[2]}")
    expect(status).to_contain_text("of 80")
    denoiser.stop()
    expect(status).to_have_text("Waiting for the denoiser to restart…")
    running.denoiser(f"--port={denoiser.address.rpartition(':')[2]}")
    expect(status).to_contain_text("Restarted · Step")
    expect(page.locator("#shown .status")).to_contain_text("after a restart")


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


def test_an_edit_uses_only_a_mask_that_was_chosen_and_shown_and_says_so(page, grpc_client, tmp_path):
    image = random_image(64, 64).convert("RGBA")
    image.putpixel((0, 0), (0, 0, 0, 0))
    image.save(photo := tmp_path / "corner.png")
    (mask := tmp_path / "mask.png").write_bytes(png(255 * np.tri(64)))
    choose_mode(page, "Edit")
    control(page, "mask_image").set_input_files(mask)
    choose_mode(page, "Rollout")
    expect(page.get_by_role("button", name="Remove mask.png")).to_be_visible()
    choose_mode(page, "Edit")
    control(page, "image").set_input_files(photo)
    fill(page, seed="007")
    run(page)
    assert "under a mask" in facts(page)
    page.locator("#shown").get_by_role("button", name="Edit").click()
    expect(page.get_by_role("button", name="Remove mask.png")).to_have_count(0)
    control(page, "image").set_input_files(photo)
    files = run(page)
    expected = grpc_client.generate("a red circle", image=photo, seed=7, num_inference_steps=4)
    np.testing.assert_array_equal(pixels(files), expected.pixels)
    assert "no mask" in facts(page)
    assert_code_writes(page, files, [photo])


def test_the_code_of_a_result_still_makes_its_files_once_the_adapter_is_replaced(page, grpc_client):
    grpc_client.load_adapter("replaced", LORA)
    try:
        page.get_by_label("Adapter", exact=True).select_option("replaced")
        fill(page)
        files = run(page)
        grpc_client.load_adapter("replaced", LORA, alpha=9)
        assert_code_writes(page, files)
    finally:
        grpc_client.unload_adapter("replaced")


def test_an_error_of_a_sleeping_stack_and_a_stopped_run_clear_by_themselves(page, grpc_client):
    fill(page, **SLOW)
    grpc_client.sleep()
    try:
        press_run(page)
        expect(page.locator("#request-error")).to_contain_text("asleep")
    finally:
        grpc_client.wake()
    expect(page.locator("#request-error")).to_be_empty()
    press_run(page)
    expect(page.locator("#live .status")).to_contain_text("of 200")
    page.keyboard.press("Escape")
    expect(page.locator("#live .run")).to_have_count(0)
    wait_until_idle(grpc_client)


def test_on_a_phone_the_first_image_comes_into_view_with_links_for_a_thumb(page):
    page.set_viewport_size({"width": 390, "height": 720})
    fill(page)
    press_run(page)
    expect(page.locator("#shown .frame img")).to_be_in_viewport(ratio=1)
    assert [link.bounding_box()["height"] >= 44 for link in page.locator("#shown .links > *").all()] == [True, True]


def test_true_cfg_shows_the_scale_that_will_run(page):
    expect(control(page, "true_cfg_scale")).to_have_attribute("placeholder", "1")
    fill(page, negative_prompt="blurry")
    expect(control(page, "true_cfg_scale")).to_have_attribute("placeholder", "4")
    run(page)
    assert "true CFG 4" in facts(page)
