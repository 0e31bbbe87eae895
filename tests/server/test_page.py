"""The page at /, in a real browser."""

import re
import shutil
import threading

import pytest
from helpers.serving import BROWSER, Actor, real_actor, serving, wait_until
from playwright.sync_api import expect, sync_playwright

from dflash2 import LLM

MARKUP = "<img src=x onerror=\"document.title='ran'\"><b>bold</b>"

pytestmark = pytest.mark.skipif(not BROWSER, reason="needs Chromium on the PATH")


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=BROWSER)


@pytest.fixture
def page(browser):
    errors = []
    with browser.new_page() as page:
        page.on("pageerror", lambda error: errors.append(error))
        yield page
    assert not errors


@pytest.fixture
def actor(saved):
    actor = Actor(saved("llama")[1])
    actor.right = 3
    return actor


class Pause:
    """Holds the model before its `passes`th pass from now, until the block ends."""

    def __init__(self, client, passes):
        self._left = passes
        self._ended = threading.Event()
        self._runner = client.service.runner
        self._step = self._runner.step

    def __enter__(self):
        self._runner.step = self._held_step

    def __exit__(self, *_):
        self._runner.step = self._step
        self._ended.set()

    def _held_step(self):
        self._left -= 1
        if self._left == 0:
            self._ended.wait()
        elif self._left == 1:
            self._ended.wait(0.05)  # longer than the server keeps outputs back
        return self._step()


def send(page, message):
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    page.get_by_label("Message").fill(message)
    page.keyboard.press("Enter")


def test_it_chats_colours_compares_and_keeps_text_as_text(page, actor):
    actor.says = f"ab{MARKUP}"[:52]
    fetched = []
    page.on("request", lambda request: fetched.append(request.url))
    timed = []
    page.on("request", lambda request: timed.append("x-dflash2-benchmark" in request.headers))
    with serving(actor, api_keys=["clé €"]) as client:
        page.goto(client.url)
        expect(page.get_by_role("alert")).to_contain_text("needs an API key. Enter below")
        page.get_by_label("API key").fill("other")
        send(page, "Hi")
        expect(page.get_by_label("Message")).to_have_value("Hi")
        expect(page.get_by_role("alert")).to_contain_text("That API key is wrong. Enter below")
        page.get_by_label("API key").fill("clé € ")
        page.get_by_label("Compare with plain decoding").check()
        send(page, MARKUP)

        expect(page.locator(".verdict")).to_contain_text("The same text.")
        expect(page.locator(".winner")).to_have_text(re.compile("(Speculation|Plain decoding) wins: |A tie"))
        expect(page.get_by_role("alert")).to_be_hidden()
        expect(page.locator("#model")).to_have_text(client.service.model.name)
        expect(page.locator(".asked")).to_have_text(MARKUP)
        expect(page.locator(".text")).to_have_text([actor.says] * 2)
        expect(page.locator(".figures")).to_contain_text(["4.00 tokens/pass", "1.00 tokens/pass"])
        drafts = page.locator(".text span")
        assert drafts.all_text_contents() == [actor.says[at : at + 3] for at in range(1, 52, 4)]
        assert drafts.first.evaluate("span => getComputedStyle(span).backgroundColor") != "rgba(0, 0, 0, 0)"
        assert not page.locator("main img, .text b").count()

        send(page, "x" * 5000)
        expect(page.get_by_role("alert")).to_contain_text("Shorten the message, or press Clear")
        expect(page.get_by_label("Message")).to_have_value("x" * 5000)
        page.get_by_label("Max tokens").fill("5")
        send(page, "And then?")
        expect(page.locator(".verdict").last).to_contain_text("raise Max tokens")
        assert f"{actor.says}<end><start>user\nAnd then?" in actor.heard
        send(page, "x" * (4069 - len(actor.tokenizer.encode(actor.heard))))  # leaves room for 3 tokens
        expect(page.locator(".verdict").last).to_contain_text("context is full. Press Clear")
        assert all(url.startswith(client.url) for url in fetched)
        assert timed[-1]


def test_stop_and_escape_keep_the_half_reply_and_a_double_click_does_not_stop(page, actor):
    actor.says = "abcdefghijklmnopqrstuvwxyz"
    with serving(actor) as client:
        page.goto(client.url)
        stops = [page.get_by_role("button", name="Stop").click, lambda: page.keyboard.press("Escape")]
        for turn, stop in enumerate(stops):
            with Pause(client, 4):
                page.get_by_label("Message").fill(f"Question {turn}")
                page.get_by_role("button", name="Send").dblclick()
                expect(page.locator(".text").nth(turn)).to_have_text("abcdefghi")
                stop()
                expect(page.locator(".verdict").nth(turn)).to_have_text("Stopped.")
                expect(page.get_by_label("Message")).to_have_value("")
                wait_until(lambda: not client.service.admission.taken)
        send(page, "Go on")
        expect(page.locator(".text").nth(2)).to_have_text(actor.says)
        assert actor.heard.count("<start>assistant\nabcdefghi<end>") == 2


def test_a_server_that_goes_down_loses_neither_the_half_reply_nor_the_next_question(page, actor):
    with serving(actor) as client:
        page.goto(client.url)
        with Pause(client, 3):
            send(page, "One")
            expect(page.locator(".text")).to_have_text("Hello")
            client.server.stop()
            client.server.stop()
            expect(page.get_by_role("alert")).to_contain_text("Check that dflash2 serve is running")
    send(page, "Two")
    expect(page.get_by_label("Message")).to_have_value("Two")
    expect(page.get_by_role("alert")).to_contain_text("Check that dflash2 serve is running")
    expect(page.locator(".text")).to_have_text(["Hello"])


def test_code_is_shown_as_code_a_reload_keeps_it_and_clear_asks(page, actor):
    code = "def f():\n    return `x`\n```\n"
    actor.says = f"Call `f()`:\n````python\n{code}````\nDone."
    pasted = "```\n    if `a`:\n\t\tb()\n```\n"
    with serving(actor) as client:
        page.goto(client.url)
        send(page, pasted)
        expect(page.locator(".text")).to_contain_text("Done.")
        expect(page.get_by_role("button", name="Send")).to_be_visible()
        page.get_by_label("Message").fill("Unsent")
        shown = page.locator("main").inner_html()
        page.reload()
        assert page.locator("main").inner_html() == shown
        assert page.locator(".text pre, .text code").all_text_contents() == ["f()", code]
        assert page.locator(".text pre span").count() > 3
        assert page.locator(".asked").text_content() == pasted

        page.get_by_role("button", name="Clear").click()  # Playwright declines the dialog
        page.get_by_role("button", name="Send").click()
        expect(page.locator(".text").nth(1)).to_contain_text("Done.")
        assert f"user\n{pasted}<end><start>assistant\n{actor.says}<end><start>user\nUnsent" in actor.heard
        page.once("dialog", lambda dialog: dialog.accept())
        page.get_by_role("button", name="Clear").click()
        page.reload()
        assert not page.locator("article").count()


@pytest.mark.parametrize("width", [360, 1100])
def test_the_view_follows_the_streaming_lane_and_keeps_its_speed_in_sight(page, actor, width):
    actor.says = "a\n" * 40
    page.set_viewport_size({"width": width, "height": 640})
    with serving(actor) as client:
        page.goto(client.url)
        page.get_by_label("Compare with plain decoding").check()
        for lane, passes, lines in [(0, 18, 33), (3, 21 + 11, 5), (5, 21 + 61, 30)]:
            with Pause(client, passes):
                send(page, "Count")
                streaming = page.locator(".lane").nth(lane)
                expect(streaming.locator(".text")).to_have_text("a\n" * lines)
                expect(streaming.locator(".tail")).to_be_in_viewport()
                expect(streaming.locator(".figures")).to_be_in_viewport(ratio=0.9)
            expect(page.locator(".verdict").nth(lane // 2)).to_contain_text("The same text.")
            expect(page.locator(".verdict").last).to_be_in_viewport()
        assert page.evaluate("document.documentElement.scrollWidth") == width


def test_a_reload_marks_the_reply_that_it_cut_and_keeps_the_settings(page, actor):
    with serving(actor) as client:
        page.goto(client.url)
        page.get_by_label("Compare with plain decoding").check()
        page.get_by_label("Temperature").fill("0.01")
        page.get_by_label("Max tokens").fill("77")
        with Pause(client, 3):
            send(page, "One")
            expect(page.locator(".text").first).to_have_text("Hello")
            page.reload()
        expect(page.locator(".verdict")).to_have_text("Cut off by a reload.")
        expect(page.get_by_label("Compare with plain decoding")).to_be_checked()
        expect(page.get_by_label("Temperature")).to_have_value("0.01")
        expect(page.get_by_label("Max tokens")).to_have_value("77")


def test_a_stop_or_a_reload_before_the_first_token_returns_the_message(page, actor):
    with serving(actor) as client:
        page.goto(client.url)
        with Pause(client, 1):
            for interrupt in (page.get_by_role("button", name="Stop").click, page.reload):
                send(page, "Wait")
                expect(page.locator(".asked")).to_have_text("Wait")
                interrupt()
                expect(page.get_by_label("Message")).to_have_value("Wait")
                assert not page.locator("article").count()


def test_the_race_names_the_faster_lane_and_claims_nothing_without_speculation(page, actor, saved):
    with serving(actor) as client:
        page.goto(client.url)
        page.get_by_label("Compare with plain decoding").check()
        named = page.evaluate("[20, 10.2, 8].map(rate => winner([{rate, ranAhead: true}, {rate: 10}]))")
        assert [text.partition("\u00d7")[0] for text in named] == [
            "Speculation wins: 2.00",
            "A tie.",
            "Plain decoding wins: 1.25",
        ]
        actor.right = 0
        send(page, "Two")
        expect(page.locator(".verdict").last).to_have_text(re.compile("^The same text. No draft token was accepted"))
    with serving(LLM(saved("llama")[1], strategy="plain")) as client:
        page.goto(client.url)
        expect(page.locator(".legend")).to_contain_text("runs no speculation")
        expect(page.get_by_label("Compare with plain decoding")).to_be_hidden()
        page.get_by_label("Max tokens").fill("4")
        send(page, "Hi")
        expect(page.locator(".name")).to_have_text("Plain")


def test_reasoning_shows_apart_and_folds(page, saved, tmp_path):
    actor = real_actor(shutil.copytree(saved("llama")[1], tmp_path / "model"), "qwen3")
    actor.says = "<think>\nLet me see.\n</think>\n\nYes."
    with serving(actor) as client:
        page.goto(client.url)
        send(page, "Well?")
        expect(page.locator(".text")).to_have_text("Yes.")
        expect(page.locator(".thoughts")).to_have_text("Let me see.")
        page.locator("summary").click()
        expect(page.locator(".thoughts")).to_be_hidden()
