"""End-to-end tests of the dashboard in Chromium. The server has no worker, so each test scores its own jobs."""

import csv
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from playwright.sync_api import expect

from scoreline.db import heartbeats
from scoreline.registry.store import register_model
from scoreline.scoring.model_directory import ModelDirectory
from tests.cluster import Cluster
from tests.db_helpers import drain_queue, enqueue_and_score, enqueue_reviews
from tests.servers import Redis
from tests.tiny_models import write_tiny_model
from tests.web.browser import launch_chromium
from tests.web.server import NEGATIVE_TEXT, POSITIVE_TEXT, ApiClient

TOKEN = "long-and-random"
EXAMPLE = Path(__file__).parents[2] / "examples/reviews.csv"
MARKUP = '<img src=x onerror="document.title=1"><b id=planted>'

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def dashboard_api(tmp_path_factory):
    directory = tmp_path_factory.mktemp("site")
    model = write_tiny_model(directory / "moods", labels=("sad", "calm", MARKUP), name="moods")
    (model / "report.html").write_text("<h1>How it did</h1><script>document.body.remove()</script>")
    manifest = json.loads((model / "manifest.json").read_text()) | {"extras": ["report.html"]}
    (model / "manifest.json").write_text(json.dumps(manifest))
    with (
        Redis() as redis,
        Cluster(f"sqlite:///{directory}/scoreline.db", redis.url, directory) as cluster,
        ApiClient(cluster, SCORELINE_API_TOKEN=TOKEN) as api,
    ):
        register_model(cluster.database, ModelDirectory.from_path(model))
        yield api


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def signed_in_context(browser, dashboard_api: ApiClient):
    context = browser.new_context(base_url=dashboard_api.url, locale="en-US")
    context.request.post("/page/session", data={"token": TOKEN}, headers={"X-Scoreline-Page": "1"})
    return context


@pytest.fixture
def page(signed_in_context, dashboard_api: ApiClient):
    """A page that fails the test on a script error, a CSP violation or a request to another host."""
    page, errors = signed_in_context.new_page(), []
    page.on("pageerror", errors.append)
    page.on("console", lambda line: "Content Security Policy" in line.text and errors.append(line.text))
    page.on("request", lambda request: dashboard_api.url in request.url or errors.append(request.url))
    yield page
    page.close()
    assert not errors


def find_card(page, title):
    return page.locator(".card", has=page.get_by_role("heading", name=title))


def focus_by_tab(page, target):
    expect(target).to_be_visible()
    for _ in range(20):
        page.keyboard.press("Tab")
        if target.evaluate("element => element === document.activeElement"):
            return
    pytest.fail(f"Tab never reaches {target}")


def test_sign_in_scoring_and_sign_out_work_by_keyboard(browser, dashboard_api: ApiClient):
    with browser.new_context() as context:
        page = context.new_page()
        assert page.goto(dashboard_api.url).status == 401
        expect(page.get_by_label("Token")).to_be_focused()
        page.keyboard.type("wrong\n")
        expect(page.get_by_role("alert")).to_have_text("The token is incorrect.")
        page.keyboard.type(f"{TOKEN}\n")

        focus_by_tab(page, page.get_by_label("Review", exact=True))
        page.keyboard.insert_text("A terrible kettle.")
        expect(page.locator(".prediction b")).to_have_text("negative")
        expect(page.locator("mark:not(.against)", has_text="terrible")).to_be_visible()
        focus_by_tab(page, page.get_by_label("Model"))
        page.keyboard.type("moods")
        expect(page.locator(".probabilities li")).to_have_count(3)
        focus_by_tab(page, page.locator("input[type=file]"))
        assert page.evaluate("document.cookie") == ""

        page.get_by_role("button", name="Sign out").press("Enter")
        expect(page.get_by_label("Token")).to_be_visible()
        assert context.request.get(f"{dashboard_api.url}/page/jobs").status == 401


def test_dropped_file_is_previewed_scored_charted_and_downloaded(page, dashboard_api: ApiClient):
    page.goto("/")
    drop_script = "text => { const d = new DataTransfer(); d.items.add(new File([text], 'shop.csv')); return d }"
    page.dispatch_event(".drop", "drop", {"dataTransfer": page.evaluate_handle(drop_script, EXAMPLE.read_text())})
    expect(page.get_by_label("Review text", exact=True)).to_have_value("text")
    expect(page.locator(".preview tbody tr")).to_have_count(5)
    page.get_by_label("Keep rating").uncheck()
    page.get_by_role("button", name="Score this file").click()
    expect(page.get_by_text("No worker is running")).to_be_visible()

    drain_queue(dashboard_api.cluster)
    expect(page.get_by_text("20 of 20")).to_be_visible()
    expect(find_card(page, "Share of each label")).to_contain_text("negative50.0%10")
    expect(find_card(page, "By column").get_by_role("row", name="Electric kettle")).to_contain_text("50%2")
    find_card(page, "Over time").get_by_role("group").press("Home")
    expect(find_card(page, "Over time")).to_contain_text("Mar 2, 2026: 5 reviews, 60% positive, 40% negative")
    page.get_by_role("button", name="Show 5 more").click()
    expect(find_card(page, "Most negative")).to_contain_text("A complete waste of money.")

    with page.expect_download() as download:
        page.get_by_role("link", name="Download CSV").click()
    rows, input_rows = (list(csv.reader(path.read_text().splitlines())) for path in (download.value.path(), EXAMPLE))
    assert [row[:4] for row in rows] == [row[:2] + row[3:] for row in input_rows]
    assert [row[4] for row in rows[:3]] == ["scoreline_label", "positive", "negative"]
    with page.expect_download() as download:
        page.get_by_role("button", name="Download Excel").click()
    assert download.value.suggested_filename == "shop-scored.xlsx"


def test_preview_recovers_from_wrong_encoding_and_unusual_column_names(page):
    def select_file(content):
        page.locator("input[type=file]").set_input_files({"name": "a.csv", "mimeType": "text/csv", "buffer": content})

    page.goto("/")
    select_file(b"")
    expect(page.get_by_role("alert")).to_contain_text("a.csv contains no reviews")
    select_file("n,constructor\n1,A lovely Café\n2,Great\n".encode("cp1252"))
    page.get_by_label("Encoding").select_option("cp1252")
    expect(page.get_by_label("Review text", exact=True)).to_have_value("constructor")
    expect(page.locator(".preview")).to_contain_text("Café")


def test_unchecked_metadata_column_is_not_stored(page, dashboard_api: ApiClient):
    row = {"text": POSITIVE_TEXT, "stars": 5, "metadata": {"email": "someone@example.com"}}
    page.goto("/")
    file = {"name": "a.jsonl", "mimeType": "text/plain", "buffer": json.dumps(row).encode()}
    page.locator("input[type=file]").set_input_files(file)
    page.get_by_label("Keep metadata").uncheck()
    page.get_by_role("button", name="Score this file").click()
    page.wait_for_url("**/jobs/*")
    drain_queue(dashboard_api.cluster)
    [result] = dashboard_api.cluster.client.job(int(page.url.rpartition("/")[2])).results()
    assert result.metadata == {"stars": 5}


def test_job_can_be_cancelled_and_retried_and_shows_its_rejections(page, dashboard_api: ApiClient):
    job = enqueue_reviews(dashboard_api.cluster, [POSITIVE_TEXT, NEGATIVE_TEXT, ""])
    page.goto("/#/jobs")
    page.get_by_role("button", name=f"Cancel, job {job.id}").press("Enter")
    expect(page.get_by_role("button", name=f"Retry 3 reviews, job {job.id}")).to_be_focused()
    assert job.status().state == "cancelled"
    page.keyboard.press("Enter")
    expect(page.get_by_role("button", name=f"Cancel, job {job.id}")).to_be_focused()
    drain_queue(dashboard_api.cluster)
    page.get_by_role("link", name=f"Job {job.id}", exact=True).click()
    expect(page.get_by_label("Rejections by reason")).to_have_text("1 empty There is no text.")


def test_remaining_time_uses_the_latest_rate_not_the_average(page):
    page.goto("/#/jobs")
    samples = [
        {"id": 1, "seconds": seconds, "scored": scored_count, "rejected": 0, "pending": 900 - scored_count}
        for seconds, scored_count in [(100, 0), (102, 300)]
    ]
    script = "async samples => samples.map((await import('/static/views/progress.js')).createRateEstimator())"
    assert page.evaluate(script, samples) == [{"rate": "–", "left": "waiting"}, {"rate": "150/s", "left": "4\xa0s"}]


def test_every_view_escapes_markup_and_fits_320_pixels(page, dashboard_api: ApiClient):
    long_markup = MARKUP + "x" * 200
    reviews = [{"id": long_markup, "text": f"bad awful film {long_markup}", "metadata": {long_markup: long_markup}}] * 2
    job = enqueue_and_score(dashboard_api.cluster, reviews, "moods", source=long_markup, keep_text=True)
    heartbeats.record_heartbeat(
        dashboard_api.cluster.database, long_markup, "cuda", 4, model_id=job.status().model_id, rate=1234.0
    )
    page.set_viewport_size({"width": 320, "height": 640})
    page.emulate_media(color_scheme="dark")
    views = {
        "workers": "1,234/s",
        "jobs": long_markup,
        f"jobs/{job.id}": "bad awful",
        "models": MARKUP,
        f"results?model={job.status().model_id}": "bad awful",
    }
    for view, expected_text in views.items():
        page.goto(f"/#/{view}")
        expect(page.locator("main")).to_contain_text(expected_text)
        assert page.locator("main img, #planted").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") == 320, view
    dashboard_api.cluster.fetch_rows("DELETE FROM scoreline_workers")


def test_model_report_opens_in_a_sandbox(page):
    page.goto("/#/models")
    expect(find_card(page, "default")).to_contain_text("Accuracy")
    with page.context.expect_page() as opened:
        find_card(page, "moods").get_by_role("link", name="Open its report").click()
    with opened.value as report:
        expect(report.get_by_role("heading")).to_have_text("How it did")
        assert report.evaluate("origin") == "null"
        assert page.request.get(report.url).headers["cross-origin-opener-policy"] == "unsafe-none"


def test_page_on_another_port_cannot_use_the_session(signed_in_context, dashboard_api: ApiClient):
    class CrossOriginHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response_only(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            form = f"<form method=post action='{dashboard_api.url}/v1/jobs/{job.id}/cancel'><button>Go</button></form>"
            self.wfile.write(f"{form}<iframe src='{dashboard_api.url}/'></iframe>".encode())

    job = enqueue_reviews(dashboard_api.cluster, [POSITIVE_TEXT])
    with ThreadingHTTPServer(("127.0.0.1", 0), CrossOriginHandler) as server, signed_in_context.new_page() as page:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        page.goto(f"http://127.0.0.1:{server.server_port}/")
        assert not page.frames[1].url.startswith(dashboard_api.url)
        page.get_by_role("button").click()
        expect(page.locator("body")).to_contain_text("Cross-site requests are not allowed")
        server.shutdown()
    assert job.status().state == "running"
