"""The report in a real browser."""

import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from nightly.records.record import CacheCounts, CheckResult, Culprit, Failure, Step
from tests.helpers import records
from tests.helpers.records import CULPRIT, HOLD, benchmark, night, result, span
from tests.helpers.records import page as render

CONTRASTS = """() => {
  const light = colour => {
    const [r, g, b] = colour.match(/[\\d.]+/g).map(v => v / 255)
      .map(v => v <= .04045 ? v / 12.92 : ((v + .055) / 1.055) ** 2.4);
    return .2126 * r + .7152 * g + .0722 * b + .05;
  };
  const behind = e => {
    const colour = getComputedStyle(e).backgroundColor;
    return colour === "rgba(0, 0, 0, 0)" ? behind(e.parentElement) : colour;
  };
  return [...document.querySelectorAll("h1, .mark, .soft, .flag, nav a, pre, button")].map(e => {
    const ratio = light(getComputedStyle(e).color) / light(behind(e));
    return Math.max(ratio, 1 / ratio);
  });
}"""


@pytest.fixture(scope="module")
def browser():
    """The system's Chromium, or else the one that `make browser` had Playwright install."""
    program = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture(scope="module")
def season():
    return render(records.history(nights=90, cells=20), "Nightly")


@pytest.fixture
def show(browser, tmp_path):
    """Opens a page, which must raise no error and ask for nothing else."""
    file, contexts, complaints = tmp_path / "report.html", [], []

    def open_page(html, width=1280, **options):
        file.write_text(html, encoding="utf-8")
        contexts.append(browser.new_context(viewport={"width": width, "height": 800}, offline=True, **options))
        page = contexts[-1].new_page()
        page.on("pageerror", lambda error: complaints.append(error))
        page.on("console", lambda message: complaints.append(message.text))
        page.on("request", lambda request: request.url == file.as_uri() or complaints.append(request.url))
        page.goto(file.as_uri())
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert complaints == []


@pytest.mark.parametrize(("scheme", "width"), [("light", 1280), ("dark", 360)])
def test_a_season_is_readable(show, season, scheme, width):
    page = show(season, width, color_scheme=scheme)
    assert len(season.encode()) < 500_000
    assert page.locator(".grid tbody tr").count() == 20
    assert page.locator(".grid td").count() == 20 * 90
    assert min(page.evaluate(CONTRASTS)) >= 4.5
    red = int(re.search(r"\d+", page.evaluate("getComputedStyle(document.body).backgroundColor"))[0])
    assert (red < 128) == (scheme == "dark")
    page.evaluate("document.querySelectorAll('details').forEach(fold => fold.open = true)")
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    expect(page.locator(".grid td").first).to_be_in_viewport()
    page.locator(".grid tbody tr").first.locator("td").last.scroll_into_view_if_needed()
    expect(page.locator(".grid tbody th").first).to_be_in_viewport()


def test_each_state_has_its_own_sign(show):
    statuses = ["built", "reused", "failed", "rejected", "blocked", "cancelled"]
    nights = [night(day, result(status=status)) for day, status in enumerate(statuses)]
    nights += [night(6, result(benchmarks=[benchmark(2, regressed=True)])), night(7, result(held={"up": HOLD}))]
    nights += [night(8, result(digest="bad")), night(9, result("b"))]
    page = show(render(nights, "Nightly", withdrawn=["bad"]))
    signs = page.locator(".grid tbody tr").first.locator("td").all_inner_texts()
    assert signs == ["", "↶", "H", "!", "…", "⊘", "▼", "✕", "=", "✓"]


def test_a_square_leads_to_its_excerpt(show):
    failure = Failure(cause="memory", step="RUN make", excerpt="cc1plus: killed")
    check = CheckResult(name="imports", status="failed", rejects=True, excerpt="ImportError")
    broken = night(
        0,
        result("a", "top", "blocked"),
        *(result(cell, status="failed", failure=failure) for cell in "ab"),
        result("c", status="rejected", checks=[check]),
    )
    page = show(render([broken, night(1, *(result(*old.job_id) for old in broken.images))], "Nightly"))
    expect(page.get_by_text("cc1plus: killed")).to_be_hidden()
    page.locator(".grid a").first.click()
    expect(page.get_by_text("cc1plus: killed")).to_be_in_viewport()
    expect(page.locator(":target")).to_contain_text(re.compile("out of memory.*a, b.*RUN make", re.DOTALL))
    page.locator(".grid a").last.click()
    expect(page.locator(":target pre")).to_have_text("ImportError")


def test_copies_the_dated_tag_of_the_last_good_image(show):
    good = result(tags=["r.example/app:latest", "r.example/app:0901"], moving_tags=["r.example/app:latest"])
    html = render([night(0, good), night(1, result(status="failed"))], "Nightly")
    page = show(html, permissions=["clipboard-read", "clipboard-write"])
    page.get_by_role("button", name="Copy").click()
    expect(page.get_by_role("button")).to_have_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()") == "docker pull r.example/app:0901"
    expect(page.locator("#pull")).to_contain_text("from an earlier night")


def test_a_hold_leads_to_its_culprit_and_the_line_that_reverts_it(show):
    flaky = CheckResult(name="gpu", status="passed", flaky=True, reason="flaky: passed on try 2")
    held = result(held={"up": HOLD}, culprit=CULPRIT, checks=[flaky], tags=["r.example/app:1"], pull=310_000_000)
    html = render([night(0, held, sources={"up": records.patched_source()})], "Nightly")
    page = show(html, 360, permissions=["clipboard-read", "clipboard-write"])
    expect(page.locator("header")).to_contain_text(re.compile("with up held.*with nvtx.patch", re.DOTALL))
    page.locator(".grid a").click()
    expect(page.locator(":target")).to_contain_text(re.compile(f"since night 26010205.*{HOLD.reason}", re.DOTALL))
    expect(page.get_by_role("link", name=CULPRIT.subject)).to_have_attribute("href", CULPRIT.link)
    page.locator(":target button").click()
    expect(page.locator(":target button")).to_have_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()") == CULPRIT.revert
    expect(page.locator("#failures")).to_contain_text("flaky: passed on try 2")
    expect(page.locator("#pull")).to_contain_text("310 MB to pull")
    assert min(page.evaluate(CONTRASTS)) >= 4.5 and page.evaluate("document.documentElement.scrollWidth") <= 360


def test_a_shared_build_counts_once(show):
    shared = {"key": "one", "spans": [span(seconds=100)], "cache": CacheCounts(hits=90, misses=10)}
    other = result("c", key="two", spans=[span(start=50, seconds=150)], cache=CacheCounts(hits=10, misses=90))
    page = show(render([night(0, result("a", **shared), result("b", **shared), other)], "Nightly"))
    first, second = (bar.bounding_box() for bar in page.locator(".bar").all())
    assert second["width"] == pytest.approx(first["width"] * 1.5, abs=1)
    assert second["x"] == pytest.approx(first["x"] + first["width"] / 2, abs=1)
    assert second["y"] >= first["y"] + first["height"]
    expect(page.locator("#caches figcaption").first).to_contain_text("50 %")


def test_plots_a_benchmark_and_marks_its_regression(show):
    values = [benchmark(4), benchmark(float("nan")), benchmark(4), benchmark(6, regressed=True)]
    page = show(render([night(day, result(benchmarks=[value])) for day, value in enumerate(values)], "Nightly"))
    assert page.locator("#benchmarks polyline").get_attribute("points").split() == [
        "6.0,74.0",
        "198.0,74.0",
        "294.0,6.0",
    ]
    assert page.locator("#benchmarks path.flag").count() == 1
    expect(page.locator("#benchmarks figcaption")).to_contain_text("6 ms ◆ regressed")


def test_upstream_text_stays_text(show):
    text = "\"'></pre></title><img src=x onerror=alert(1)><script>alert(1)</script>{{ 7 * 7 }}"
    measured = benchmark(1, regressed=True, name=text, reason=text, excerpt=text, span=span(text))
    measured.metrics[0].name = measured.metrics[0].unit = text
    failure = Failure(cause="step", step=text, excerpt=f"\x1b[31m{text}\udcff https://me:hunter2@git.example")
    culprit = Culprit(kind="commit", message=text, subject=text, link="javascript:alert(1)", revert=text, source=text)
    record = night(
        0,
        result(text, "c", held={text: HOLD}, culprit=culprit),
        result(text, text, tags=[text], benchmarks=[measured], cache=CacheCounts(hits=1, misses=0)),
        result(text, "b", "failed", reason=text, failure=failure, spans=[span(text)]),
        sources={text: records.source(0, "javascript:alert(1)//a/b")},
        warnings=[text],
    )
    page = show(render([record], text), 360)
    assert page.title() == text
    assert page.locator("pre").all_inner_texts() == [f"{text}? https://***@git.example", text]
    assert page.locator("img, [onerror], a:not([href^='#'])").count() == 0
    assert page.locator("script").count() == 1
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_nothing_to_show(show):
    expect(show(render([], "Nightly")).locator("main")).to_contain_text("No nights are recorded yet")
    expect(show(render([night(0, running=True)], "Nightly")).locator("header")).to_contain_text("still running")


def test_long_excerpts_keep_their_end():
    failure = Failure(cause="step", excerpt="noise\n" * 50_000 + "the error")
    html = render([night(day, result(status="failed", failure=failure)) for day in range(90)], "Nightly")
    assert html.count("the error") == 90
    assert len(html) < 300_000


def test_the_first_screen_of_a_phone_names_the_one_cell_of_forty_that_failed(show):
    results = [result(f"cell-{n:02}", status="failed" if n == 37 else "built") for n in range(40)]
    page = show(render([night(0, *results)]), 360)
    expect(page.get_by_text("failed: cell-37")).to_be_in_viewport()
    page.locator(".grid tbody tr").last.evaluate("row => row.scrollIntoView({block: 'end'})")
    expect(page.locator(".grid thead th").last).to_be_in_viewport()


def test_a_held_night_on_a_phone_says_so_once_and_shows_the_grid(show):
    warnings = [f"up is held at 1111111 since night 26010205 in a, because {'of a long error ' * 80}", "x " * 900]
    held = night(0, result(held={"up": HOLD}), sources={"up": records.source(0)}, warnings=warnings)
    page = show(render([held]), 360)
    expect(page.locator(".sources")).to_contain_text("held at 1111111")
    expect(page.locator(".grid td")).to_be_in_viewport()
    assert page.content().count("since night 26010205") == 1


def test_a_phone_gets_a_list_of_the_longest_steps(show):
    built = result(spans=[span(seconds=4000)], steps=[Step(name="[2/3] RUN make", seconds=3900)])
    page = show(render([night(0, built)]), 360)
    assert page.locator(".longest li").all_inner_texts() == ["1h06m app in a", "1h05m app in a: [2/3] RUN make"]


def test_back_leads_from_a_problem_to_the_grid_again(show, season):
    page = show(season, 360)
    square = page.locator(".grid tbody tr").last.locator("a").last
    square.click()
    expect(square).not_to_be_in_viewport()
    page.go_back()
    expect(square).to_be_in_viewport()
