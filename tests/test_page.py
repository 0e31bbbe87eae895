"""The page at /, in a real browser."""

import shutil

import pytest
from helpers.serving import Actor, serving
from playwright.sync_api import expect, sync_playwright

BROWSER = shutil.which("chromium") or shutil.which("chromium-browser")
MARKUP = "<img src=x onerror=\"document.title='ran'\"><b>bold</b>"


@pytest.mark.skipif(not BROWSER, reason="needs Chromium on the PATH")
def test_the_page_chats_colours_races_and_keeps_text_as_text(saved):
    actor = Actor(saved("llama")[1])
    actor.says = f"ab{MARKUP}"[:52]
    actor.right = 3
    with serving(actor, api_key="key") as client, sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=BROWSER).new_page()
        fetched = []
        errors = []
        expect.set_options(timeout=30_000)
        page.on("request", lambda request: fetched.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(client.url)
        page.get_by_label("API key").fill("key")
        page.get_by_label("Race plain decoding").check()
        page.get_by_label("Message").fill(MARKUP)
        page.keyboard.press("Enter")

        expect(page.locator(".verdict")).to_contain_text("The same text. Speculation ran at")
        expect(page.locator("#model")).to_have_text(client.service.model)
        expect(page.locator(".asked")).to_have_text(MARKUP)
        expect(page.locator(".text")).to_have_text([actor.says] * 2)
        expect(page.locator(".figures")).to_contain_text(["4.00 tokens/pass", "1.00 tokens/pass"])
        drafts = page.locator(".text span")
        assert drafts.all_text_contents() == [actor.says[at : at + 3] for at in range(1, 52, 4)]
        assert drafts.first.evaluate("span => getComputedStyle(span).backgroundColor") != "rgba(0, 0, 0, 0)"
        assert not page.locator("main img, .text b").count()

        page.get_by_label("Message").fill("x" * 5000)
        page.get_by_role("button", name="Send").click()
        expect(page.locator(".error")).to_contain_text("Shorten the prompt")
        expect(page.get_by_label("Message")).to_have_value("x" * 5000)
        page.get_by_label("Message").fill("And then?")
        page.keyboard.press("Enter")
        expect(page.locator(".verdict").last).to_contain_text("The same text.")
        assert f"{actor.says}<end><start>user\nAnd then?" in actor.heard
        assert not errors
        assert all(url.startswith(client.url) for url in fetched)
