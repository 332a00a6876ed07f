"""What a reader sees and does on the report page."""

import html

import pytest
from logs import BASE, MIB, rmm_log, snapshot, staircase
from playwright.sync_api import expect

WHOLE = "Operations 0 to 70"
# The margins of the timeline's plot, in pixels.
LEFT, RIGHT = 56, 6


def point(page, at, positions=71):
    """Where a position is on the timeline, when it is not zoomed."""
    page.locator("#timeline").scroll_into_view_if_needed()
    settle(page)
    box = page.locator("#timeline").bounding_box()
    x = box["x"] + LEFT + (at + 0.5) * (box["width"] - LEFT - RIGHT) / positions
    return x, box["y"] + box["height"] / 2


def settle(page):
    page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")


def picture(page, selector):
    settle(page)
    return page.locator(selector).first.evaluate("canvas => canvas.toDataURL()")


def facts(locator):
    labels, values = (locator.locator(tag).all_text_contents() for tag in ("dt", "dd"))
    return dict(zip(labels, values, strict=True))


def shown_range(page):
    _, first, _, last = page.locator("#range").text_content().replace(",", "").split()
    return int(first), int(last)


def overflows(page):
    return page.evaluate("document.documentElement.scrollWidth > innerWidth")


@pytest.fixture
def stairs(open_report):
    return open_report("stairs.csv", staircase())


@pytest.mark.parametrize(
    ("trace", "peak", "width"),
    [
        ("torch-2.11.pickle.xz", "327.03 MiB", 400),
        ("rmm-26.10.csv", "55.15 MiB", 1600),
        ("cupy-streams.csv.xz", "3.01 GiB", 800),
    ],
)
def test_a_real_log_shows_its_peak_everywhere(open_report, trace, peak, width):
    page = open_report(trace, width=width)
    expect(page.locator("#verdict")).to_contain_text(peak)
    expect(page.locator("#comparison b").first).to_have_text(peak)
    expect(page.locator("#peak .lead")).to_contain_text(peak)
    page.get_by_role("button", name="Peak", exact=True).click()
    assert facts(page.locator(".map").first)["Live"] == peak
    assert not overflows(page)


def test_a_drag_zooms_and_reset_restores(stairs):
    expect(stairs.locator("#range")).to_have_text(WHOLE)
    before = picture(stairs, "#timeline")
    stairs.mouse.move(*point(stairs, 20))
    stairs.mouse.down()
    stairs.mouse.move(*point(stairs, 45))
    stairs.mouse.up()
    stairs.mouse.move(0, 0)
    expect(stairs.locator("#range")).to_have_text("Operations 20 to 45")
    assert picture(stairs, "#timeline") != before
    stairs.locator("#zoom-reset").click()
    expect(stairs.locator("#range")).to_have_text(WHOLE)
    assert picture(stairs, "#timeline") == before


def test_the_wheel_zooms_with_ctrl_and_otherwise_scrolls_the_page(stairs):
    stairs.mouse.move(*point(stairs, 35))
    stairs.keyboard.down("Control")
    stairs.mouse.wheel(0, -100)
    stairs.keyboard.up("Control")
    expect(stairs.locator("#range")).not_to_have_text(WHOLE)
    first, last = shown_range(stairs)
    assert 0 < first < 35 < last < 70
    top = stairs.evaluate("scrollY")
    stairs.mouse.wheel(0, 100)
    stairs.wait_for_function("top => scrollY > top", arg=top)
    assert shown_range(stairs) == (first, last)


def test_keys_zoom_and_pan(stairs):
    timeline = stairs.locator("#timeline")
    timeline.press("+")
    assert shown_range(stairs) == (30, 65)
    timeline.press("ArrowLeft")
    assert shown_range(stairs) == (23, 58)
    timeline.press("0")
    assert shown_range(stairs) == (0, 70)


def test_hovering_over_the_timeline_gives_the_figures(stairs):
    tooltip = stairs.locator("#tooltip")
    stairs.mouse.move(*point(stairs, 25))
    expect(tooltip.locator("h3")).to_have_text("Operation 25 · 24.000 s")
    assert facts(tooltip)["Live"] == "100.00 MiB"
    stairs.mouse.move(*point(stairs, 60))
    expect(tooltip.locator("h3")).to_contain_text("Operation 60")
    assert facts(tooltip)["Live"] == "80.00 MiB"
    assert facts(tooltip)["Failed"] == "16.00 MiB, fragmentation"
    stairs.mouse.move(0, 0)
    expect(tooltip).to_be_hidden()


def test_choosing_a_moment_changes_the_maps(stairs):
    pictures = {picture(stairs, ".map canvas")}

    def check(at, live):
        expect(stairs.locator("#moment")).to_contain_text(f"After operation {at} ")
        assert [facts(shown)["Live"] for shown in stairs.locator(".map").all()] == [live] * 2
        pictures.add(picture(stairs, ".map canvas"))

    check(60, "80.00 MiB")
    stairs.mouse.click(*point(stairs, 12))
    check(12, "48.00 MiB")
    stairs.locator("#slider").press("ArrowRight")
    check(13, "52.00 MiB")
    for name, at, live in [("Peak", 40, 160), ("End", 70, 40), ("Failure", 60, 80)]:
        stairs.get_by_role("button", name=name, exact=True).click()
        check(at, f"{live}.00 MiB")
    assert len(pictures) == 5


def test_a_long_log_snaps_to_a_moment_that_both_maps_have(open_report):
    page = open_report("gpt2-train.csv.xz")
    page.mouse.click(*point(page, 50_000, positions=136_670))
    expect(page.locator("#moment")).to_contain_text("the nearest kept to")
    for _ in range(4):
        recorded, replayed = (facts(shown)["Live"] for shown in page.locator(".map").all())
        assert recorded == replayed
        page.locator("#slider").press("ArrowRight")


def test_many_failures_are_chosen_from_a_list(open_report):
    page = open_report("stairs.csv", staircase(failures=30))
    page.get_by_role("button", name="Peak", exact=True).click()
    page.locator("#jumps select").select_option(index=17)
    expect(page.locator("#moment")).to_contain_text("After operation 60 ")
    expect(page.locator("#jumps select")).to_have_value("17: 16.00 MiB, fragmentation")
    expect(page.locator("#failure")).to_contain_text("At line 78, a request for 16.00 MiB")


def test_a_maps_totals_are_exact_where_small_ranges_are_merged(open_report):
    small = [("allocate", block, 1) for block in range(8)] + [("allocate", 8, 8192)]
    page = open_report("merged.csv", rmm_log(small + [("free", block, 1) for block in (1, 3, 4)]))
    page.get_by_role("button", name="End", exact=True).click()
    totals = facts(page.locator(".map").last)
    assert (totals["Free"], totals["Largest free run"]) == ("3.00 MiB", "2.00 MiB")


def test_a_log_too_large_to_replay_still_has_its_timeline(open_report):
    page = open_report("huge.csv", rmm_log([("allocate", 0, 1 << 30), ("free", 0, 1 << 30)]))
    page.mouse.move(*point(page, 1, positions=3))
    expect(page.locator("#tooltip")).to_be_visible()
    assert facts(page.locator("#tooltip")) == {"Live": "1.00 PiB"}
    expect(page.locator("#comparison b")).to_have_text(["1.00 PiB"])


def test_hovering_over_a_map_describes_the_range(open_report):
    page = open_report("two.pickle", snapshot(["first", "second"]))
    canvas, tooltip = page.locator(".map canvas").first, page.locator("#tooltip")
    expect(page.locator("#map-scale")).to_contain_text("Each row is 4 MiB")
    canvas.scroll_into_view_if_needed()
    settle(page)
    canvas.hover(position={"x": 100, "y": 20})
    expect(tooltip.locator("h3")).to_have_text("Live")
    shown = facts(tooltip)
    assert (shown["Address"], shown["Size"]) == (hex(BASE + 4 * MIB), "4.00 MiB")
    assert "second" in shown["Site"]
    canvas.hover(position={"x": 100, "y": 80})
    expect(tooltip.locator("h3")).to_have_text("Free")
    shown = facts(tooltip)
    assert (shown["Address"], shown["Size"]) == (hex(BASE + 8 * MIB), "56.00 MiB")
    assert facts(page.locator(".map").first)["Largest free run"] == "56.00 MiB"


def test_a_row_opens_to_its_call_stack_and_tabs_regroup(open_report):
    peak = open_report("two.pickle", snapshot(["first", "second"])).locator("#peak")
    row = peak.get_by_role("button", name="second")
    row.click()
    expect(peak.locator(".stack li")).to_contain_text(["second", "outermost"])
    row.click()
    expect(peak.locator(".stack")).to_have_count(0)
    peak.get_by_role("button", name="Stream").click()
    expect(peak.locator("td:not(:first-child)")).to_have_text(["8.00 MiB", "2", "100.0%"])


def test_the_theme_follows_the_system_until_it_is_toggled(stairs):
    def look():
        pictures = picture(stairs, "#timeline"), picture(stairs, ".map canvas")
        return *pictures, stairs.evaluate("getComputedStyle(document.body).backgroundColor")

    light = look()
    stairs.emulate_media(color_scheme="dark")
    expect(stairs.locator("#theme")).to_have_text("Light theme")
    assert all(one != other for one, other in zip(look(), light, strict=True))
    stairs.locator("#theme").click()
    assert look() == light


def test_canvases_have_a_pixel_for_each_of_the_screens(open_report):
    page = open_report("stairs.csv", staircase(), device_scale_factor=2)
    settle(page)
    ratios = "all => all.map(canvas => canvas.width / canvas.getBoundingClientRect().width)"
    assert page.locator("canvas").evaluate_all(ratios) == [2, 2, 2]


MARKUP = [
    "<script>",
    "</script><script>window.ran=1</script>",
    "<!--<script>",
    "<img src=x onerror=window.ran=1>",
    "{{data}}",
    "{{script}}&amp;",
]


def assert_nothing_ran(page):
    assert page.evaluate("window.ran") is None
    assert page.locator("script").count() == 2
    assert page.locator("img").count() == 0


def test_markup_in_a_frame_is_text(open_report):
    page = open_report("frames.pickle", snapshot(MARKUP))
    for row in page.locator("#peak button.name").all():
        row.click()
    innermost = page.locator("#peak .stack li:first-child").all_inner_texts()
    for index, name in enumerate(MARKUP):
        assert any(f"{name}.py:{index + 1}" in frame for frame in innermost), innermost
    canvas = page.locator(".map canvas").first
    canvas.scroll_into_view_if_needed()
    settle(page)
    canvas.hover(position={"x": 100, "y": 50})
    expect(page.locator("#tooltip")).to_contain_text(MARKUP[3])
    assert_nothing_ran(page)


def test_markup_in_a_label_or_a_file_name_is_text(open_report):
    name = "<script><!--<img src=x onerror=window.ran=1>{{data}}&amp;.csv"
    rows = "".join(f'"{label}",0,5,{MIB}\n' for label in MARKUP)
    page = open_report(name, f"id,lower,upper,size\n{rows}".encode())
    expect(page.locator("#title")).to_contain_text(name)
    assert name in page.title()
    assert sorted(page.locator("#peak .name").all_inner_texts()) == sorted(MARKUP)
    assert_nothing_ran(page)


def test_long_names_do_not_widen_a_narrow_page(open_report):
    page = open_report("n" * 200 + ".pickle", snapshot(["x" * 900]), width=400)
    page.locator("#peak button.name").click()
    expect(page.locator("#peak .stack")).to_be_visible()
    assert not overflows(page)


def test_a_snapshot_with_no_trace_has_maps_and_no_timeline(open_report):
    page = open_report("still.pickle", snapshot(["first", "second"], traced=False))
    assert facts(page.locator(".map").first)["Live"] == "8.00 MiB"
    expect(page.locator("#over-time")).to_be_hidden()
    expect(page.locator("#slider")).to_be_hidden()
    expect(page.locator("#breakdowns h2")).to_have_text(["Live"])
    expect(page.locator("#pinning")).not_to_contain_text("after operation")


def test_an_empty_log_has_only_a_verdict(open_report):
    page = open_report("empty.csv", rmm_log([]))
    expect(page.locator("#comparison b").first).to_have_text("0 B")
    expect(page.locator("section:visible")).to_have_count(1)


def test_the_verdict_reads_with_no_script(open_report):
    page = open_report("stairs.csv", staircase(), java_script_enabled=False)
    expect(page.locator("#verdict h2")).to_be_visible()
    expect(page.locator("#verdict li.fragmentation")).to_be_visible()


def test_the_page_works_in_a_notebooks_sandboxed_frame(make_page, visit, tmp_path):
    source = html.escape(make_page("stairs.csv", staircase()).read_text())
    notebook = tmp_path / "notebook.html"
    notebook.write_text(
        '<meta charset="utf-8">'
        f'<iframe sandbox="allow-scripts" width="900" height="800" srcdoc="{source}"></iframe>'
    )
    frame = visit(notebook).frame_locator("iframe")
    frame.locator("#theme").click()
    expect(frame.locator("#theme")).to_have_text("Light theme")
    frame.locator("#zoom-in").click()
    expect(frame.locator("#range")).to_have_text("Operations 30 to 65")
