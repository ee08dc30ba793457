"""The HTML file, in headless Chromium."""

import itertools
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from support import HOSTILE

from graph_logger.formats import html


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"),
            args=["--disable-background-networking"],
            timeout=300_000,
        )
        expect.set_options(timeout=300_000)
        yield browser
        browser.close()


@pytest.fixture
def view(browser, tmp_path):
    page = browser.new_page(viewport={"width": 1300, "height": 900}, offline=True)
    page.set_default_timeout(300_000)
    problems, path = [], tmp_path / "graph.html"
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: problems.append(message.text))
    page.on("request", lambda r: r.url == path.as_uri() or problems.append(r.url))

    def open_page(graph, **options):
        page.goto(graph.save(path, **options).as_uri())
        page.wait_for_selector("[data-box]")
        return page

    yield open_page
    page.close()
    assert not problems


def titles(page):
    return page.locator(".gl-title").all_text_contents()


def title(page, text):
    return page.locator(".gl-title").get_by_text(text, exact=True).first


def test_llama_opens_folded_and_expands_on_click(view, llama, tmp_path):
    page = view(llama)
    assert (tmp_path / "graph.html").stat().st_size < 3_000_000
    first = titles(page)
    assert len(first) < 30
    assert "2×8×16" in page.locator(".gl-wire text").all_text_contents()

    title(page, "layers×32").click()
    assert {f"layers.{i}" for i in range(32)} <= set(titles(page))
    assert page.locator(".gl-note", has_text="rotary_emb").count() == 31
    before = title(page, "layers.1").bounding_box()
    title(page, "layers.1").click()
    assert title(page, "layers.1").bounding_box()["y"] == pytest.approx(before["y"], abs=5)
    title(page, "self_attn").click()
    assert "scaled_dot_product_attention" in titles(page)

    page.click("#reset")
    title(page, "model").click()
    assert "layers×32" not in titles(page)
    title(page, "model").click()
    assert titles(page) == first


def test_search_and_details(view, llama):
    page = view(llama)
    page.keyboard.press("/")
    page.keyboard.type("Q_PROJ")
    expect(page.locator("#panel h2")).to_have_text("32 matches")
    page.locator("#panel .row", has_text="layers.17.").click()
    box = page.locator(".gl-box.selected").bounding_box()
    assert 0 < box["x"] < 950
    assert 50 < box["y"] < 850
    details = page.inner_text("#panel")
    for fact in ("model.layers.17.self_attn.q_proj.weight", "16×16", "8.19K", "modeling_llama.py:"):
        assert fact in details
    page.locator("#panel .row", has_text="input_layernorm").click()
    expect(page.locator("#panel h2")).to_have_text("mul")
    page.fill("#search", "no such thing")
    expect(page.locator("#panel h2")).to_have_text("No matches")


def test_pan_zoom_and_keyboard(view, flawed):
    page = view(flawed)
    fold = title(page, "blocks×3")
    start = fold.bounding_box()
    page.mouse.move(start["x"] + 5, start["y"] + 5)
    page.mouse.down()
    page.mouse.move(start["x"] + 105, start["y"] + 55, steps=3)
    page.mouse.up()
    moved = fold.bounding_box()
    assert (moved["x"], moved["y"]) == pytest.approx((start["x"] + 100, start["y"] + 50), abs=1)
    assert "blocks.0" not in titles(page)  # A drag is no click.
    transform = page.get_attribute("#world", "transform")
    page.mouse.wheel(0, -300)
    expect(page.locator("#world")).not_to_have_attribute("transform", transform)
    assert fold.bounding_box()["width"] > 1.4 * start["width"]
    page.click("#fit")
    assert fold.bounding_box()["x"] == pytest.approx(start["x"], abs=1)
    page.locator("[aria-expanded=false]").first.press("Enter")
    assert "blocks.0" in titles(page)


def test_findings_lead_to_their_nodes(view, flawed):
    page = view(flawed)
    assert page.locator(".gl-lost-wire").count() == 1
    page.locator(".finding .row", has_text="aux.weight").click()
    assert page.locator(".gl-box.selected.gl-flagged .gl-title").text_content() == "aux"


def test_boxes_do_not_overlap(view, llama):
    boxes = view(llama, depth=3).evaluate(
        """() => [...document.querySelectorAll(".gl-closed")].slice(0, 150)
            .map((box) => box.querySelector("rect").getBoundingClientRect().toJSON())"""
    )
    assert len(boxes) == 150
    for a, b in itertools.combinations(boxes, 2):
        across = min(a["right"], b["right"]) - max(a["left"], b["left"])
        assert across <= 0 or min(a["bottom"], b["bottom"]) <= max(a["top"], b["top"])


def test_light_and_dark(view, flawed):
    page = view(flawed)
    light, dark = "rgb(247, 248, 250)", "rgb(18, 21, 27)"
    expect(page.locator("body")).to_have_css("background-color", light)
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", dark)
    page.click("#theme")
    expect(page.locator("body")).to_have_css("background-color", light)


def test_a_hostile_name_stays_text(view, hostile):
    page = view(hostile, depth=9)
    assert (page.inner_text("h1"), page.title()) == (HOSTILE, f"{HOSTILE} · model graph")
    assert HOSTILE in titles(page)
    assert f"{HOSTILE}p" in page.inner_text("#panel")
    page.fill("#search", HOSTILE)
    page.press("#search", "Enter")
    assert page.inner_text("#panel h2") == HOSTILE
    assert (page.locator("b").count(), page.locator("script").count()) == (0, 2)


def test_a_large_graph_is_compressed(view, llama, monkeypatch, tmp_path):
    plain = len(html.to_html(llama))
    monkeypatch.setattr(html, "COMPRESS_ABOVE", 1000)
    assert "layers×32" in titles(view(llama))
    assert (tmp_path / "graph.html").stat().st_size < plain / 2
