"""The page, in headless Chromium against real services."""

import base64
import io
import json
from pathlib import Path

import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from numoe_orchestrator.config.origins import is_own_page
from tests.support import builds
from tests.support.processes import http_get, serving
from tests.support.scripted import HI, call, write_scripted

HTML = '<img src="/page/bait" onerror="window.hacked=1"><script>window.hacked=1</script>'
CODE = "if a < b:\n    print('<b>')"
PIECES = (
    "<think>",
    "Let me <i>see</i>.",
    "</think>",
    "# Title\n\nSome **bold** and `code`. ",
    HTML,
    "\n\n![picture](http://127.0.0.1:9/bait.png) [bad](javascript:window.hacked=1)\n\n",
    f"```python\n{CODE}\n```\n\n",
    "1. one\n   - inner\n2. two\n\n| a | b |\n|---|---|\n| 1 | 2 |\n",
)
KEY = "secret-key"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def server(tmp_path_factory, granite):
    folder = tmp_path_factory.mktemp("page")
    write_scripted(folder / "<b>marked.gguf", PIECES)
    write_scripted(folder / "plain.gguf")
    (folder / "random.gguf").symlink_to(granite.gguf)
    with serving("--models-dir", folder, "--gpu", "none", "--cpu-workers", 2, "--temp", 0, "-ub", 256) as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=builds.tool("chromium"), args=QUIET)


@pytest.fixture
def page(browser):
    """No test may make the page throw, break its policy, or ask for anything but the service's own routes."""
    page = browser.new_context(permissions=["clipboard-read", "clipboard-write"]).new_page()
    faults = []
    page.on("pageerror", faults.append)
    page.on("console", lambda message: "Policy" in message.text and faults.append(message.text))
    page.on("request", lambda request: "bait" in request.url and faults.append(request.url))
    page.on("dialog", lambda dialog: dialog.accept())
    yield page
    assert page.evaluate("window.hacked") is None
    page.context.close()
    assert faults == []


def visit(page, server, model):
    page.goto(f"http://{server.http}/")
    page.get_by_label("Model", exact=True).select_option(model)


def send(page, text):
    page.get_by_label("Message", exact=True).fill(text)
    with page.expect_request("**/v1/chat/completions") as sent:
        page.keyboard.press("Enter")
    return sent.value.post_data_json


def last_reply(page):
    return page.locator("article.assistant").last


def finished(page):
    expect(last_reply(page)).to_have_attribute("aria-busy", "false")
    return last_reply(page)


def test_a_reply_is_markdown_and_its_html_stays_text(page, server):
    visit(page, server, "<b>marked")
    send(page, HTML)
    reply = finished(page)
    expect(page.locator("article.user .text")).to_have_text(HTML)
    expect(reply.locator(".markdown")).to_contain_text(HTML)
    assert page.locator("#messages :is(img, script, i, b)").count() == 0
    assert reply.locator("a").all_inner_texts() == ["picture"]
    shown = [reply.locator(tag).first.inner_text() for tag in ("h2", "p strong", "p code", "ol ul", "td")]
    assert shown == ["Title", "bold", "code", "inner", "1"]
    expect(reply.locator("footer")).to_contain_text(f"<b>marked · {len(PIECES) + 1} tokens at")

    expect(reply.get_by_text("Let me <i>see</i>.")).to_be_hidden()
    reply.get_by_text("Reasoning").press("Enter")
    expect(reply.get_by_text("Let me <i>see</i>.")).to_be_visible()
    reply.locator("figure").get_by_text("Copy").press("Enter")
    expect(reply.get_by_text("Copied")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()") == CODE


def test_no_text_makes_the_markdown_hang_or_fail(page, server):
    visit(page, server, "plain")
    texts = [unit * 20_000 for unit in ("> ", "- ", "*a ", "[", "[a](", "`", "**a", "|", "_a ", "http://", " ")]
    texts += ["".join(PIECES)[:end] for end in range(len("".join(PIECES)))]
    script = "async (texts) => { const m = await import('/page/markdown.js'); return texts.map(m.markdown).length }"
    assert page.evaluate(script, texts) == len(texts)


def test_settings_editing_and_retrying_reach_the_request_and_outlast_a_reload(page, server):
    visit(page, server, "plain")
    page.get_by_role("button", name="Settings").click()
    page.get_by_label("System prompt").fill("Be brief.")
    page.get_by_label("Most tokens").fill("1")
    page.keyboard.press("Escape")
    request = send(page, "First")
    assert (request["max_tokens"], request["messages"][0]) == (1, {"role": "system", "content": "Be brief."})
    expect(finished(page)).to_contain_text("reached the limit of tokens")
    assert [message["content"] for message in send(page, "Second")["messages"]] == [
        "Be brief.",
        "First",
        "Good",
        "Second",
    ]
    finished(page)

    page.reload()
    expect(page.locator("article")).to_have_count(4)
    expect(page.get_by_label("Model", exact=True)).to_have_value("plain")
    page.get_by_role("button", name="Edit").first.click()
    page.get_by_label("Your message").fill("Changed")
    page.keyboard.press("Enter")
    finished(page)
    with page.expect_request("**/v1/chat/completions") as retried:
        page.get_by_role("button", name="Retry").click()
    assert [message["content"] for message in retried.value.post_data_json["messages"]] == ["Be brief.", "Changed"]
    finished(page)

    with page.expect_download() as exported:
        page.get_by_role("button", name="Export", exact=True).click()
    assert Path(exported.value.path()).read_text() == "## You\n\nChanged\n\n## plain\n\nGood\n"
    page.get_by_role("button", name="New chat").click()
    expect(page.locator("article")).to_have_count(0)
    with page.expect_download() as exported:
        page.get_by_role("button", name="Export all").click()
    assert [len(each["messages"]) for each in json.loads(Path(exported.value.path()).read_text())] == [2]
    page.get_by_label("Delete Changed").click()
    expect(page.locator("#conversations li")).to_have_count(0)


def test_an_image_goes_with_its_message_and_outlasts_a_reload(page, server):
    visit(page, server, "plain")
    Image.new("RGB", (3000, 30), "red").save(file := io.BytesIO(), "PNG")
    files = {"a.png": file.getvalue(), "b.png": b"no image"}
    page.set_input_files("#picker", [{"name": name, "mimeType": "image/png", "buffer": files[name]} for name in files])
    expect(page.get_by_text("b.png is no image.")).to_be_visible()
    image, text = send(page, "Look")["messages"][0]["content"]
    sent = Image.open(io.BytesIO(base64.b64decode(image["image_url"]["url"].partition(",")[2])))
    assert (sent.size, text["text"]) == ((2048, 21), "Look")
    finished(page)
    page.reload()
    expect(page.locator("article.user img")).to_have_js_property("naturalWidth", 2048)


def test_loading_and_progress_show_and_a_reply_can_be_stopped(page, server):
    call(server.http, "/api/generate", {"model": "random", "keep_alive": 0})
    visit(page, server, "random")
    expect(page.locator("#state")).to_have_text("Not loaded")
    # The reply goes on to the end of the context, and the prompt is slow enough to be seen.
    page.route(
        "**/completions", lambda route: route.continue_(post_data={**route.request.post_data_json, "ignore_eos": True})
    )
    page.evaluate("""() => {
        window.seen = [];
        const note = () => seen.push(document.querySelector("article.assistant footer")?.textContent ?? "");
        new MutationObserver(note).observe(document.getElementById("messages"), {childList: true, subtree: true});
    }""")
    send(page, "a 1 " * 1000)
    expect(last_reply(page)).to_contain_text("Writing")
    page.keyboard.press("Escape")
    expect(finished(page).locator("footer")).to_contain_text("stopped")
    seen = page.evaluate("seen")
    assert "Loading the model" in seen
    assert any(text.startswith("Reading the prompt") for text in seen)

    page.get_by_role("link", name="Machine").click()
    expect(page.locator("#figures")).to_contain_text("0running")
    assert page.locator(".worker strong").all_inner_texts() == ["cpu0", "cpu1"]
    expect(page.locator("#placement table")).to_contain_text("cpu1")
    expect(page.locator("#heat-note")).to_contain_text("3 blocks down, and 7 experts across")
    page.locator("#heat-map").hover(position={"x": 3, "y": 3})
    expect(page.locator("#heat-note")).to_contain_text("Block 0, expert 0")


def test_a_stream_says_how_far_the_prompt_has_been_read(server):
    body = {"model": "plain", "prompt": [7] * 600, "stream": True, "return_progress": True}
    events = call(server.http, "/completion", body).events
    progress = [event["prompt_progress"] for event in events if "prompt_progress" in event]
    assert {each["total"] for each in progress} == {600}
    assert (progress[0]["processed"], progress[-1]["processed"]) == (0, 600)
    assert {each["processed"] for each in progress} <= {0, 256, 512, 600}
    assert "prompt_progress" not in call(server.http, "/completion", {**body, "return_progress": False}).text


@pytest.mark.parametrize(("scheme", "colour"), [("light", "rgb(246, 247, 246)"), ("dark", "rgb(16, 20, 19)")])
def test_it_fits_a_phone_in_light_and_dark(page, server, scheme, colour):
    page.set_viewport_size({"width": 360, "height": 640})
    page.emulate_media(color_scheme=scheme)
    visit(page, server, "<b>marked")
    send(page, "x" * 300)
    finished(page)
    expect(page.locator("body")).to_have_css("background-color", colour)
    expect(page.get_by_role("button", name="Send")).to_be_in_viewport()
    page.get_by_role("button", name="Chats").click()
    expect(page.get_by_role("button", name="New chat")).to_be_focused()
    overflow = "(id) => { const e = document.getElementById(id); return e.scrollWidth - e.clientWidth }"
    assert page.evaluate(overflow, "scroller") == 0
    page.get_by_role("link", name="Machine").click()
    expect(page.locator("#heat-note")).to_have_text("This model has no experts.")
    assert page.evaluate(overflow, "machine") == 0


def test_it_asks_for_the_token_and_shows_a_refusal_and_a_lost_connection(page, tmp_path):
    with serving("-m", write_scripted(tmp_path / "m.gguf"), "--api-key", KEY, "-c", 64, "--temp", 0) as server:
        assert http_get(server.http, "/page/machine")[0] == 401
        page.goto(f"http://{server.http}/")
        page.get_by_label("Token or API key").fill("wrong")
        page.keyboard.press("Enter")
        expect(page.get_by_text("did not accept")).to_be_visible()
        page.get_by_label("Token or API key").fill(KEY)
        page.keyboard.press("Enter")
        expect(page.locator("#state")).to_have_text("Ready")
        send(page, "Hi")
        expect(finished(page)).to_contain_text("Good day")
        send(page, "x" * 100)
        expect(finished(page)).to_contain_text("The service refused this. The prompt has")
    expect(page.get_by_role("alert")).to_contain_text("The service does not answer")
    page.get_by_role("button", name="Retry").last.click()
    expect(finished(page)).to_contain_text("The connection was lost.")


def test_without_the_page_its_routes_are_gone(tmp_path):
    with serving("-m", write_scripted(tmp_path / "m.gguf"), "--no-webui") as server:
        assert [http_get(server.http, path)[0] for path in ("/", "/page/main.js", "/page/machine")] == [404] * 3


def test_only_a_page_from_the_ports_own_address_may_call_a_port_that_has_no_key(server):
    def status_from(origin, host):
        return call(
            server.http, "/v1/chat/completions", {"model": "plain", "messages": HI}, Origin=origin, Host=host
        ).status

    assert is_own_page("http://192.0.2.7:8080", "192.0.2.7:8080")
    assert not is_own_page("http://192.0.2.7:9090", "192.0.2.7:8080")
    assert not is_own_page("http://moved.example:8080", "moved.example:8080")
    assert status_from(f"http://{server.http}", server.http) == 200
    assert status_from("http://192.0.2.7", server.http) == 403
