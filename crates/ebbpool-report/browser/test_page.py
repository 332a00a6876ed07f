"""What a reader sees and does on the report page."""

import html

import pytest
from logs import (
    BASE,
    MIB,
    rmm_log,
    sliding_window,
    snapshot,
    split_segment,
    staircase,
    taking_turns,
)
from playwright.sync_api import expect

WHOLE = "Operations 0 to 70"
# The margins of the timeline's plot, in pixels.
LEFT, RIGHT = 68, 6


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
    stairs.evaluate("scrollTo(0, 0)")
    stairs.keyboard.press("ArrowDown")
    settle(stairs)
    tooltip = stairs.locator("#tooltip")
    expect(tooltip).to_be_visible()
    expect(tooltip.locator("h3")).to_contain_text("Operation 59 ")
    assert facts(tooltip)["Live"] == "84.00 MiB"
    stairs.keyboard.press("Tab")
    expect(tooltip).to_be_hidden()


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


def test_in_a_long_log_a_click_chooses_its_operation_and_the_maps_show_the_nearest(open_report):
    page = open_report("gpt2-train.csv.xz")
    page.locator("#slider").fill("50003")
    expect(page.locator("#map-moment mark")).to_contain_text("the nearest to 50,003 that the page")
    recorded, replayed = (facts(shown)["Live"] for shown in page.locator(".map").all())
    assert recorded == replayed
    for _ in range(12):
        page.locator("#timeline").press("+")
    first, last = shown_range(page)
    for offset in (7, 8):
        page.mouse.click(*point(page, offset, positions=last - first + 1))
        expect(page.locator("#moment")).to_contain_text(f"After operation {first + offset:,} ")


def test_a_table_of_another_moment_says_so_and_a_maps_block_opens_at_its_own(open_report):
    page = open_report("window.csv", sliding_window(100_001))
    largest = page.locator("#largest")

    def checked_position():
        at = int(largest.locator(".lead").inner_text().split()[2].strip(".,").replace(",", ""))
        live = sorted((1 + n % 7, 2 * n) for n in range((at - 1) // 2, at // 2 + 1))[::-1]
        cells = [cell for size, born in live for cell in (f"{size}.00 MiB", f"{born:,}")]
        expect(largest.locator("td:nth-child(2), td:nth-child(3)")).to_have_text(cells)
        return at

    page.locator("#slider").fill("70003")
    expect(largest.locator("mark")).to_contain_text("the nearest to 70,003 that the page keeps")
    assert checked_position() != 70_003
    page.locator(".map canvas").first.press("Home")
    page.keyboard.press("Enter")
    expect(page.locator("#moment")).to_have_text(f"After operation {checked_position():,}")
    expect(page.locator("mark")).to_have_count(0)
    expect(focused(page)).to_contain_text("chosen in the map")


def test_a_click_tells_alike_blocks_apart(open_report):
    page = open_report("alike.csv", rmm_log([("allocate", 4 * n, 4) for n in range(16)]))
    page.locator(".map canvas").first.click(position={"x": 100, "y": 6 + 2 * 15 + 5})
    births = page.locator("#largest td:nth-child(3)")
    expect(births).to_have_text([str(n + 1) for n in range(16)])
    expect(page.locator("#largest .chosen td:nth-child(3)")).to_have_text("3")


def test_a_mark_opens_its_own_block_where_small_ranges_are_merged(open_report):
    blocks = [(0, 2), (2, 1), (4, 2), (40, 1), (240, 1 << 18)]
    rows = [("allocate", *block) for block in blocks] + [("allocate failure", None, 1000)]
    page = open_report("merged.csv", rmm_log(rows))
    expect(page.locator("#splits td:nth-child(2)").first).to_have_text("1.00 MiB")
    canvas, born = (
        page.locator(".map canvas").first,
        page.locator("#largest .chosen td:nth-child(3)"),
    )
    canvas.click(position={"x": 6, "y": 1})
    expect(born).to_have_text("4")
    reached = []
    for key in ["Home", "ArrowRight", "ArrowRight"]:
        canvas.press(key)
        canvas.press("Enter")
        reached.append(born.inner_text())
    assert reached == ["1", "4", "5"]


def test_a_failure_that_was_not_searched_for_splits_says_so(open_report):
    failing = [[("allocate", 4 * n, 1), ("allocate failure", None, 8)] for n in range(14)]
    page = open_report("failures.csv", rmm_log([row for pair in failing for row in pair]))
    expect(page.locator("#splits tbody")).to_have_count(12)
    page.locator("#jumps select").select_option(index=12)
    expect(page.locator("#splits")).to_be_visible()
    expect(page.locator("#splits .lead")).to_contain_text("Not known for this failure")


def test_many_failures_are_chosen_from_a_list(open_report):
    page = open_report("stairs.csv", staircase(failures=1200), width=320)
    assert not overflows(page)
    expect(page.locator("#failure h3")).to_have_text("Failure 1,200 of 1,200")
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
    canvas.hover(position={"x": 100, "y": 26})
    expect(tooltip.locator("h3")).to_have_text("Live")
    shown = facts(tooltip)
    assert (shown["Address"], shown["Size"]) == (hex(BASE + 4 * MIB), "4.00 MiB")
    assert "second" in shown["Site"]
    canvas.hover(position={"x": 100, "y": 80})
    expect(tooltip.locator("h3")).to_have_text("Free")
    shown = facts(tooltip)
    assert (shown["Address"], shown["Size"]) == (hex(BASE + 8 * MIB), "56.00 MiB")
    assert facts(page.locator(".map").first)["Largest free run"] == "56.00 MiB"


def test_held_memory_is_not_given_as_nothing_before_the_first_operation(open_report):
    page = open_report("two.pickle", snapshot(["first", "second"]))
    for held in ["64.00 MiB", None]:
        page.locator("#timeline").press("ArrowDown")
        assert facts(page.locator("#tooltip")).get("Held by PyTorch") == held


def test_a_streams_whole_address_is_shown(open_report):
    page = open_report("two.pickle", snapshot(["first"] * 2, stream=140_210_342_912_016))
    cell = page.locator("#largest td:last-child").first
    expect(cell).to_have_text("140210342912016")
    text = """cell => {
        const range = new Range();
        range.selectNodeContents(cell);
        return [...range.getClientRects()].map(line => line.width < cell.clientWidth);
    }"""
    assert cell.evaluate(text) == [True]


def test_the_limits_excess_is_the_verdicts_however_the_limit_is_rounded(open_report):
    page = open_report("one.csv", rmm_log([("allocate", 0, 1025)]))
    expect(page.locator("#verdict")).to_contain_text("1.01 GiB, 1.001 times")
    expect(page.locator("#comparison small")).to_have_text("<0.1% more")


def test_a_row_opens_to_its_call_stack_and_tabs_regroup(open_report):
    peak = open_report("two.pickle", snapshot(["first", "second"])).locator("#peak")
    row = peak.get_by_role("button", name="second")
    row.click()
    expect(peak.locator(".stack li")).to_contain_text(["second", "outermost"])
    row.click()
    expect(peak.locator(".stack")).to_have_count(0)
    peak.get_by_role("button", name="Size").click()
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


@pytest.fixture
def split(open_report):
    return open_report("split.pickle", split_segment())


def focused(page):
    return page.locator(":focus")


def coloured(canvas, colour):
    """How many of a canvas's pixels have a colour of the style sheet."""
    count = """(canvas, name) => {
        const copy = new OffscreenCanvas(canvas.width, canvas.height).getContext("2d");
        copy.drawImage(canvas, 0, 0);
        const pixels = copy.getImageData(0, 0, canvas.width, canvas.height);
        const style = getComputedStyle(canvas).getPropertyValue(name);
        const wanted = parseInt(`${style.trim().slice(1)}ff`, 16);
        const view = new DataView(pixels.data.buffer);
        let found = 0;
        for (let i = 0; i < view.byteLength; i += 4) found += view.getUint32(i) === wanted;
        return found;
    }"""
    settle(canvas.page)
    return canvas.evaluate(count, f"--{colour}")


def test_it_opens_on_the_last_failure_with_the_users_frames_first(split):
    box = split.locator("#failure")
    expect(box.locator("h3")).to_have_text("Failure 2 of 2, in attention (model.py:57)")
    own = ["attention (/work/model.py:57)", "main (/work/train.py:9)"]
    expect(box.locator("li:visible")).to_have_text(own)
    box.locator("summary").press("Enter")
    expect(box.locator("li:visible")).to_have_count(2 + 42)
    split.get_by_role("button", name="Failure 1").click()
    expect(box.locator("li:visible").first).to_have_text("probe (/work/model.py:12)")


def test_the_largest_blocks_follow_the_moment_and_open_to_their_stacks(split):
    largest = split.locator("#largest")
    expect(largest.locator(".name").first).to_have_text("(no call stack)")
    largest.locator(".name").first.press("Enter")
    expect(largest.locator(".reason")).to_contain_text("before the recording")
    split.locator("#slider").press("ArrowLeft")
    expect(largest.locator(".lead")).to_have_text("640.00 MiB was live, in 27 blocks.")
    expect(largest.locator("tbody").first.locator("td")).to_have_text(
        ["forward (model.py:42)", "512.00 MiB", "26", "0"]
    )
    largest.locator(".name").first.press("Enter")
    expect(largest.locator("li:visible").first).to_have_text("forward (/work/model.py:42)")


def test_a_row_that_sums_several_stacks_says_so_and_shows_each(split):
    peak = split.locator("#peak")
    peak.get_by_role("button", name="load (model.py:3) 2 stacks").click()
    expect(peak.locator(".reason")).to_have_text("This row sums 2 stacks.")
    expect(peak.locator("h4")).to_have_text(["72.00 MiB in 18 blocks", "24.00 MiB in 6 blocks"])
    expect(peak.locator("li:visible")).to_contain_text(["load", "resume", "load", "main"])


def test_a_tiny_block_is_visible_and_marked_where_it_splits_free_memory(split, open_report):
    canvas = split.locator(".map canvas").first
    expect(split.locator("#splits td")).to_have_text(
        ["log_loss (model.py:77)", "512 B", "1024.00 MiB", "0"]
    )
    assert coloured(canvas, "failure") > 24
    # Rows are 64 MiB, so the block starts the ninth.
    canvas.click(position={"x": 1, "y": 6 + 8 * 15 + 5})
    expect(focused(split)).to_have_text("log_loss (model.py:77) chosen in the map")
    expect(split.locator("#largest li:visible").first).to_have_text("log_loss (/work/model.py:77)")
    split.locator("#slider").fill("20")
    expect(split.locator("#splits")).to_be_hidden()
    assert coloured(canvas, "failure") == 0

    rows = [("allocate", 0, 1 << 16), ("allocate", 1 << 16, 1), ("free", 0, 1 << 16)]
    page = open_report("tiny.csv", rmm_log(rows))
    page.get_by_role("button", name="End", exact=True).click()
    assert coloured(page.locator(".map canvas").first, "live") == 2 * 12


def test_the_keys_do_it_all_and_never_drop_the_focus(split):
    split.locator("#timeline").press("ArrowDown")
    expect(split.locator("#moment")).to_have_text("After operation 27")
    canvas = split.locator(".map canvas").first
    canvas.press("Home")
    canvas.press("ArrowRight")
    assert facts(split.locator("#tooltip"))["Site"] == "log_loss (model.py:77)"
    canvas.press("Enter")
    expect(focused(split)).to_have_attribute("aria-expanded", "true")
    expect(focused(split)).to_contain_text("log_loss")

    # Each control is used until it has no more effect.
    lost = "document.activeElement === document.body"
    for name in ["#zoom-in", "#zoom-out", "#zoom-reset", "#largest .more", "#pinning .link"]:
        split.locator(name).first.focus()
        for _ in range(4):
            split.keyboard.press("Enter")
            assert not split.evaluate(lost), name


def test_each_stream_has_its_own_peak_and_line(open_report):
    page = open_report("turns.csv", taking_turns())
    streams = page.locator("#streams")
    expect(streams.locator("td:nth-child(2)")).to_have_text(["64.00 MiB"] * 4)
    expect(streams.locator("td:nth-child(4)")).to_have_text(["1.00 MiB"] * 3 + ["64.00 MiB"])
    is_high = "(path, at) => path.isPointInFill(new DOMPoint(at + 0.5, 100))"
    for line, peak in zip(streams.locator("path").all(), (2, 5, 8, 11), strict=True):
        assert [at for at in range(13) if line.evaluate(is_high, at)] == [peak]
    streams.get_by_role("button", name="5", exact=True).click()
    expect(page.locator("#moment")).to_have_text("After operation 5")
    expect(focused(page)).to_be_in_viewport()


def test_zooming_fits_the_vertical_axis_to_what_is_shown(open_report):
    rows = [("allocate", 0, 8192)] + [("allocate", 8192 + 8 * n, 8) for n in range(40)]
    page = open_report("tall.csv", rmm_log(rows))
    expect(page.locator("#scale")).to_have_text("0 B to 8.64 GiB")
    before = coloured(page.locator("#timeline"), "live-area")
    page.locator("#zoom-in").click()
    expect(page.locator("#range")).to_have_text("Operations 21 to 41")
    expect(page.locator("#scale")).to_have_text("8.14 GiB to 8.33 GiB")
    assert coloured(page.locator("#timeline"), "live-area") < 0.7 * before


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
    innermost = page.locator("#peak .stack > ol > li:first-child").all_inner_texts()
    for index, name in enumerate(MARKUP):
        assert any(f"{name}.py:{index + 1}" in frame for frame in innermost), innermost
    canvas = page.locator(".map canvas").first
    canvas.scroll_into_view_if_needed()
    settle(page)
    canvas.hover(position={"x": 100, "y": 56})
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


def test_three_failures_buttons_fit_a_narrow_page(open_report):
    assert not overflows(open_report("stairs.csv", staircase(failures=3), width=320))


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
    expect(page.locator("#verdict .part-failures")).to_contain_text("That is fragmentation")
    expect(page.locator("#key .part-sums")).to_contain_text("40 blocks")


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
