"""The page, in a real Chromium."""

import os
import shutil
import sys
from pathlib import Path

import pytest
from recordings import GIB, MIB, Recording, hostile, lost_peaks, memwarden, month

playwright = pytest.importorskip("playwright.sync_api")


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium)


@pytest.fixture
def opened(browser, tmp_path):
    """Opens a recording's page. The test fails if a page asks for anything else, or logs anything."""
    file, complaints = tmp_path / "report.html", []

    def open_page(directory, **options):
        memwarden("report", directory, "--html", file, check=True)
        page = browser.new_page(offline=True, **options)
        page.on("request", lambda request: request.url == file.as_uri() or complaints.append(request.url))
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", lambda error: complaints.append(error))
        page.goto(file.as_uri())
        return page

    yield open_page
    for context in browser.contexts:
        context.close()
    assert complaints == []


def press(page, name):
    page.get_by_role("button", name=name, exact=True).first.click()


def test_a_real_leak_in_a_file_with_a_hostile_name(opened, watched, script):
    source = """
        import time
        kept = {"<b>": []}
        while True:
            kept["<b>"].append(b"x" * (2 << 20))  # <img src=x>
            time.sleep(0.05)
    """
    done = watched(script(source, os.fsdecode(b'<i>"\n\x1b[2J\xff.py')), limit="260M")
    page = opened(done.out)
    assert page.inner_text("h1").startswith("The kernel killed the job for lack of memory")
    assert "kept" in page.inner_text(".cause") and "Fix:" in page.inner_text(".cause")
    assert '<i>"\\n\\u{1b}[2J\ufffd.py' in page.inner_text(".legend")
    assert page.locator("img, i").count() == 0
    assert page.locator(".plot .forecast").count() > 0
    assert "\x1b" not in done.stderr + memwarden("report", done.out).stdout


def test_hover_zoom_and_views(opened, tmp_path):
    recording = Recording(ranks=[0, 1]).work(100, lambda t: 3 * GIB if t == 50 else GIB)
    recording.add(peaks=[{"phase": "eval", "pool": "host", "peak_bytes": 2 * GIB}])
    recording.add(rescue={"kind": "saved", "seconds": 1}).add(rescue={"kind": "restarted"})
    page = opened(recording.end().save(tmp_path / "rec"))
    plot = page.locator(".plot").first
    assert {"saved", "restart", "30 s"} <= set(plot.locator("text").all_text_contents())
    assert page.locator(".tiles b").all_inner_texts() == ["rank 0", "rank 1"]
    assert "peak in eval" in page.locator(".legend").last.inner_text()

    box = plot.bounding_box()
    middle, y = box["x"] + 62 + (box["width"] - 72) / 2, box["y"] + 100
    page.mouse.move(middle, y)
    assert page.inner_text(".tip").startswith("50 s, step ") and "peak: 3.00 GiB" in page.inner_text(".tip")
    page.mouse.move(middle - 40, y)
    page.mouse.down()
    page.mouse.move(middle + 40, y)
    page.mouse.up()
    assert "48 s" in plot.text_content() and "30 s" not in plot.text_content()
    press(page, "Step")
    assert "480" in plot.locator("text").all_text_contents()
    press(page, "All")
    assert "800" in plot.locator("text").all_text_contents()
    press(page, "Kind of page")
    assert "private and kernel" in page.inner_text(".legend")


def test_keys_read_figures_and_zooming_keeps_the_spike(opened, tmp_path):
    page = opened(Recording().work(100, lambda t: 3 * GIB if t == 90 else GIB).end().save(tmp_path / "rec"))
    plot, tip = page.locator(".plot").first, page.locator(".tip").first
    assert "zoom" in page.inner_text(".hint")
    for _ in range(3):
        press(page, "+")
    assert "90 s" in plot.text_content() and "60 s" not in plot.text_content()
    plot.press("ArrowRight")
    assert tip.inner_text().startswith("90 s") and "peak: 3.00 GiB" in tip.inner_text()
    for _ in range(40):
        plot.press("ArrowLeft")
    assert tip.inner_text().startswith("80 s") and "peak: 1.00 GiB" in tip.inner_text()
    plot.press("Escape")
    assert tip.is_hidden()


def test_on_a_phone_the_reading_is_below_the_chart_and_closes(opened, tmp_path):
    directory = Recording().work(100).end().save(tmp_path / "rec")
    page = opened(directory, viewport={"width": 360, "height": 700}, has_touch=True)
    plot, tip = page.locator(".plot").first, page.locator(".tip").first
    plot.tap()
    assert "peak: " in tip.inner_text()
    assert tip.bounding_box()["y"] >= plot.bounding_box()["y"] + plot.bounding_box()["height"]
    page.tap("h1")
    assert tip.is_hidden()


def test_the_end_of_a_killed_job_reads_true(opened, tmp_path):
    recording = Recording().work(20, lambda t: 3 * GIB)
    recording.add(alert={"kind": "forecast", "pool": "host", "at_s": 20, "eta_s": 90, "limit_bytes": 4 * GIB})
    for _ in range(20):
        recording.add(recording.now + 1, sample={"pool": "host", "floor": MIB, "peak": MIB})
    page = opened(recording.end().save(tmp_path / "rec"))
    plot, tip = page.locator(".plot").first, page.locator(".tip").first
    plot.scroll_into_view_if_needed()
    box = plot.bounding_box()

    def point_at(t):
        page.mouse.move(box["x"] + 62 + (box["width"] - 72) * t / 44, box["y"] + 100)

    point_at(10)
    assert len(tip.inner_text().splitlines()) > 2
    point_at(35)
    assert tip.inner_text().splitlines()[1:] == ["peak: 1.00 MiB"]
    point_at(43)
    assert tip.inner_text().splitlines()[1:] == ["after the end"]
    point_at(30)
    page.mouse.down()
    point_at(36)
    page.mouse.up()
    press(page, "Step")
    assert "200" in plot.locator("text").all_text_contents()


def point_at(page, plot, share):
    plot.scroll_into_view_if_needed()
    box = plot.bounding_box()
    page.mouse.move(box["x"] + 62 + (box["width"] - 72) * share, box["y"] + 100)


def test_a_mark_reads_as_the_list_does_and_a_kill_shows_what_was_held_before_it(opened, tmp_path):
    recording = Recording().work(10, lambda t: t * 100 * MIB)
    recording.add(10.5, alert={"kind": "threshold", "pool": "host", "at_s": 10.5, "limit_bytes": 4 * GIB})
    recording.add(11, progress={"step": 900}).add(20, sample={"pool": "host", "floor": GIB, "peak": 4 * GIB})
    recording.add(20.4, sample={"pool": "host", "floor": MIB, "peak": 265 * MIB})
    page = opened(recording.killed().save(tmp_path / "rec"))
    plot, tip = page.locator(".plot").first, page.locator(".tip").first
    point_at(page, plot, 1)
    assert "peak: 4.00 GiB" in tip.inner_text()
    assert tip.bounding_box()["y"] >= plot.bounding_box()["y"] + plot.bounding_box()["height"] - 1
    point_at(page, plot, 10.58 / 20.4)
    assert tip.inner_text().splitlines()[0].split(", ")[1] == page.inner_text(".story time").split(", ")[1]


def test_a_device_has_no_reading_before_its_first_sample(opened, tmp_path):
    recording = Recording().work(50).add(limit={"pool": "cuda:0", "bytes": 16 * GIB, "source": "NVML"})
    for t in range(50, 101):
        recording.add(t, sample={"pool": "cuda:0", "floor": GIB, "peak": 9 * GIB})
    page = opened(recording.end().save(tmp_path / "rec"))
    plot, tip = page.locator(".plot").last, page.locator(".tip").last
    point_at(page, plot, 0.2)
    assert tip.inner_text().splitlines()[1:] == ["no sample at this time"]
    point_at(page, plot, 0.7)
    assert "peak: 9.00 GiB" in tip.inner_text()


def test_on_paper_a_chart_is_whole_and_a_bill_has_its_colours(opened, tmp_path):
    bill = [{"use": "processes", "bytes": GIB, "modules": [["`kept`", GIB]]}]
    recording = Recording().work(100).add(causes=[{"kind": "spike", "bill": bill}])
    page = opened(recording.killed().save(tmp_path / "rec"))
    assert page.inner_text(".bill .aside") == "kept 1.00 GiB"
    # A browser lays the page out for paper without running its scripts again.
    page.emulate_media(media="print")
    page.evaluate("document.body.style.width = '600px'")
    line, plot = page.locator(".line").first.bounding_box(), page.locator(".plot").first.bounding_box()
    assert line["x"] + line["width"] <= plot["x"] + plot["width"] < 1000
    assert page.locator(".parts span").evaluate("it => getComputedStyle(it).printColorAdjust") == "exact"


def test_on_a_short_phone_the_reading_is_brought_onto_the_screen(opened, tmp_path):
    directory = Recording().work(100).end().save(tmp_path / "rec")
    page = opened(directory, viewport={"width": 360, "height": 500}, has_touch=True)
    plot, tip = page.locator(".plot").first, page.locator(".tip").first
    plot.evaluate("it => it.scrollIntoView({block: 'end'})")
    plot.tap()
    assert 0 < tip.bounding_box()["y"] + tip.bounding_box()["height"] <= 501


@pytest.mark.parametrize("name", ["ranks", "rescue", "fit", "device"])
def test_a_real_recording_of_each_kind_draws_on_a_phone(opened, tmp_path, name):
    (tmp_path / "rec").mkdir()
    shutil.copy(Path(__file__).parents[1] / f"run/format-1/{name}.jsonl", tmp_path / "rec")
    page = opened(tmp_path / "rec", viewport={"width": 360, "height": 700})
    shows = {"ranks": "rank 1", "rescue": "resumed", "fit": "rehearsal", "device": "cuda:0 memory"}
    assert shows[name] in page.inner_text("body") and page.locator(".plot .line").count() > 0
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_a_job_that_spills_shows_what_was_spilled(opened, watched, script):
    job = script("import time\nkept = [(b'x' * (8 << 20), time.sleep(0.03)) for _ in range(40)]\ntime.sleep(1.5)")
    page = opened(watched(job, "--spill", limit="200M").out)
    press(page, "Kind of page")
    assert "spilled" in page.inner_text(".legend") and "spill" in page.inner_text(".story")


@pytest.mark.slow
def test_a_rehearsal_draws_its_worst_step_with_the_waste_marked(opened, tmp_path):
    job = [sys.executable, Path(__file__).parents[1] / "fit/jobs/wasteful.py", "idle_encoder"]
    memwarden("fit", "--gpu", "t4", "--html", "fit.html", "--out", "rec", "--", *job, cwd=tmp_path, check=True)
    page = opened(tmp_path / "rec", viewport={"width": 360, "height": 700})
    assert page.inner_text(".cause").startswith("Cause: unused memory")
    assert {"parameters", "activations", "the level without the waste"} <= set(
        page.inner_text(".profile ul").split("\n")
    )
    assert {"forward", "backward"} <= set(page.locator(".phases span").all_text_contents())
    (wasted,) = page.locator(".profile tr", has_text="waste").filter(has=page.locator("b")).all_inner_texts()
    assert "256 MiB" in wasted and "encoder" in wasted and "wasteful.py:" in wasted
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert 'class="profile"' in (tmp_path / "fit.html").read_text()


def test_hostile_text_on_a_dark_phone(opened, tmp_path):
    hostile().save(tmp_path / "rec")
    Recording("other", ranks=[2]).work(20).raises(lost_peer=True).save(tmp_path / "rec")
    page = opened(tmp_path / "rec", viewport={"width": 360, "height": 700}, color_scheme="dark")
    for part in ("h1", ".cause pre", ".story", ".legend", ".tiles"):
        assert "</script><img src=x" in page.inner_text(part)
    assert page.evaluate("[window.hacked, document.images.length, document.scripts.length]") == [None, 0, 2]
    assert not {"\x1b", "\u202e"} & set(page.content())
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(18, 22, 27)"


def test_a_healthy_job_gets_its_request_even_without_scripts(opened, tmp_path):
    page = opened(Recording().work(60, lambda t: 1600 * MIB).end().save(tmp_path / "rec"), java_script_enabled=False)
    assert all(part in page.inner_text(".advice") for part in ("--mem=2G", "memory: 2Gi", "2.44 GiB, 61%"))


def test_recordings_with_next_to_nothing_or_nonsense(opened, tmp_path):
    assert "not known" in opened(Recording().save(tmp_path / "empty")).inner_text("h1")
    most = 2**64 - 1
    absurd = Recording(limit=0).work(3, lambda t: most).add(1, sample={"pool": "host", "peak": most, "cache": most})
    assert opened(absurd.add(progress={"step": most}).end().save(tmp_path / "absurd")).locator(".plot").count() == 1
    assert memwarden("watch", tmp_path / "absurd").returncode == 0


def test_a_month_keeps_every_peak_in_a_small_page(opened, tmp_path):
    recording, spikes = month(devices=1)
    page = opened(recording.end().save(tmp_path / "rec"))
    html = (tmp_path / "report.html").read_text()
    assert len(html.encode()) < 5_000_000
    assert len(spikes) > 50 and lost_peaks(html, spikes) == []
    assert page.evaluate("document.querySelector('.line').points.length") < 1500


def test_a_page_never_replaces_a_recording(tmp_path):
    file = Recording().end().save(tmp_path) / "0.jsonl"
    assert "it is a recording" in memwarden("report", tmp_path, "--html", file).stderr
    assert "cannot write" in memwarden("report", tmp_path, "--html", tmp_path / "no" / "page.html").stderr
