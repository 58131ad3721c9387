"""The dashboard and the report, in real Chromium."""

import os
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from support.endings import GATED
from support.pages import Dashboard, store_large_run
from support.project import until

pytestmark = pytest.mark.xdist_group("browser")
expect.set_options(timeout=60_000)

MARKUP = """</script><img src=x onerror="window.hit=1">&amp;'é #%+<!--"""
OFF_THE_NETWORK = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        assert not os.environ.get("JOBYARD_TEST_ALL"), "chromium is not installed"
        pytest.skip("chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=OFF_THE_NETWORK)


@pytest.fixture
def page(browser):
    """No page may raise an error, break its own policy, or run users' markup."""
    page, problems = browser.new_page(), []
    page.set_default_timeout(60_000)
    page.requests = []
    page.on("request", lambda request: page.requests.append(request.url))
    page.on("pageerror", lambda error: problems.append(str(error)))
    page.on("console", lambda line: "Policy" in line.text and problems.append(line.text))
    yield page
    assert not problems and not page.locator("img").count() and not page.evaluate("window.hit")
    page.close()


def listed(page):
    return page.locator("#table a")


def test_a_report_of_a_failed_run(project, page):
    project.write("noise", f"\x1b[31m{MARKUP}\x1b[0m\n")
    project.workflow(f"""
        wf.job("quick", shell="true")
        wf.job("slow", shell="sleep 0.3", after=["quick"], memory="1G")
        wf.job({MARKUP!r}, shell="cat noise; exit 3", after=["quick", "slow"], retries=1)
        wf.job("last", shell="true", after=[{MARKUP!r}])
    """)
    project.run(expect=1)
    project.write("workflow.py", "raise SystemExit('a page must not load this')")
    project.jobyard("report", "-o", "out/run.html")
    assert str(project.path) not in project.read("out/run.html")
    page.goto(address := (project / "out/run.html").as_uri())

    expect(page.locator("#summary")).to_contain_text("2 of 4 jobs done")
    expect(page.locator("#attention pre")).to_have_text(MARKUP)
    expect(page.locator(".graph b")).to_have_text(["quick", "slow", MARKUP, "last"])
    expect(page.locator(".graph .arrow")).to_have_count(4)
    expect(page.locator("#timeline details a")).to_have_text(["quick", "slow", MARKUP])
    expect(page.locator("#timeline rect.wasted")).to_have_count(2)
    expect(page.locator("#resources tr", has_text="slow")).to_contain_text("of 1G")
    expect(page.locator("#resources")).to_contain_text("By cause: exit code")
    expect(listed(page)).to_have_text([MARKUP, "last", "quick", "slow"])

    page.keyboard.press("/")
    page.keyboard.type("ONERROR")
    expect(listed(page)).to_have_text([MARKUP, "last"])
    page.keyboard.press("ArrowDown")
    page.keyboard.press("Enter")
    expect(page.locator("#job-name")).to_have_text(MARKUP)
    expect(page.locator("#panel .log")).to_have_text([MARKUP, MARKUP])
    expect(page.locator("#panel summary").first).to_contain_text("Attempt 2 of run 1 exit code 3")
    assert not page.locator("[data-action]").count()
    page.keyboard.press("j")
    expect(page.locator("#panel")).to_contain_text(f"It waits for {MARKUP} (failed).")
    page.keyboard.press("Escape")
    expect(listed(page).last).to_be_focused()
    page.locator("#timeline rect.wasted").last.dispatch_event("click")
    expect(page.locator("#job-name")).to_have_text(MARKUP)
    page.keyboard.press("Escape")

    background = "getComputedStyle(document.body).backgroundColor"
    light = page.evaluate(background)
    page.emulate_media(color_scheme="dark")
    assert page.evaluate(background) != light
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert page.requests == [address]


def test_the_dashboard_follows_a_run_and_steers_it(project, page):
    dashboard = Dashboard(project)
    page.goto(dashboard.url)
    expect(page.locator("#summary")).to_contain_text("No workflow has run in this folder")
    project.write("noise", MARKUP)
    project.workflow(f"""
        open("loads", "a").write("once\\n")
        wf.job({MARKUP!r}, shell={"cat noise; " + GATED!r}, time="10m")
        for n in range(3):
            wf.job(f"next{{n}}", shell="true", after=[{MARKUP!r}])
    """)
    run = project.start("--wait")
    expect(page.locator("#summary")).to_contain_text("Time left")
    page.locator("#summary a", has_text="1 running").click()
    expect(listed(page)).to_have_text([MARKUP])
    page.keyboard.press("Enter")
    expect(page.locator("#panel .log")).to_have_text(MARKUP)

    page.locator("#panel [data-action=hold]").press("Enter")
    page.keyboard.type(f"<b>{MARKUP}\n")
    expect(page.locator("#panel .verdict")).to_have_text("Held")
    assert project.jobs()[MARKUP]["reason"] == f"<b>{MARKUP}"
    page.locator("#panel [data-action=release]").click()
    page.locator("[name=memory]").fill("plenty")
    page.keyboard.press("Enter")
    expect(page.locator("#problem")).to_contain_text("'plenty' is not a size")
    page.locator("[name=memory]").fill("70M")
    page.keyboard.press("Enter")
    expect(page.locator("#panel details").first).to_contain_text("70M of memory")
    page.locator("#close").click()

    page.locator("#state").select_option("waiting")
    page.locator("#search").fill("next1")
    page.locator("#bulk button", has_text="Cancel 1…").click()
    page.locator("#go").click()
    expect(page.locator("body > .toast")).to_have_text("Cancelled next1.")
    project.write("go")
    run.finish(expect=1)
    expect(page.locator("#summary")).to_contain_text("3 of 4 jobs done")
    assert project.states()["next1"] == "cancelled" and project.lines("loads") == ["once"]
    assert all(url.startswith(f"http://127.0.0.1:{dashboard.port}/") for url in page.requests)
    dashboard.server.kill()
    expect(page.locator("#lost")).to_contain_text("no longer up to date")


def test_a_large_run_makes_small_pages_that_search_alike(project, page):
    store_large_run(project, 12_000, nodes=60)
    dashboard = Dashboard(project)
    project.jobyard("report")
    assert (project / "report.html").stat().st_size < 1_500_000
    for address in dashboard.url, (project / "report.html").as_uri():
        page.goto(address)
        expect(page.locator("#found")).to_have_text("1–25 of 12,001")  # noqa: RUF001
        assert page.evaluate("document.querySelectorAll('*').length") < 8000
        expect(page.locator(".tracks .name").last).to_have_text("21 other nodes")
        expect(page.locator(".tracks .name", has_text="node59")).to_have_count(1)
        page.locator("#order").select_option("longest")
        expect(listed(page).first).to_have_text("fit[sample=1234,model=quadratic]")
        page.locator("#search").fill("NODE59  fail")
        until(lambda: page.locator("#found").inner_text().endswith("of 29"))
        page.locator("#next").click()
        expect(listed(page)).to_have_count(4)
        listed(page).last.click()
        expect(page.locator("#panel summary")).to_contain_text("node lost")
    page.goto(f"{address}#job=fit[sample=11977,model=quadratic]")
    expect(page.locator("#panel")).to_contain_text("2,000 jobs, and not of this one")


def test_pools_and_nodes_are_shown_and_a_fault_in_them_spoils_nothing_else(project, page):
    pool = f'[pools.fast]\npath = "{project.path.parent}/pool"\ngranularity = "1M"\n'
    project.write("jobyard.toml", pool + 'capacity = "100M"')
    (project.path.parent / "pool").mkdir()
    project.jobyard("buffer", "create", "genome", "--size", "30M")
    project.jobyard("nodes", "exclude", "n3", "--on", "local", "--reason", MARKUP)
    project.workflow(f"wf.job({MARKUP!r}, shell={GATED!r}, scratch='20M')")
    project.start()
    page.goto(Dashboard(project).url)
    expect(page.locator("#pools")).to_contain_text("50M used")
    expect(page.locator("#pools td:first-child")).to_have_text(["genome", MARKUP])
    expect(page.locator("#nodes tbody")).to_contain_text(["n3"])
    expect(page.locator("#nodes .why")).to_have_text(MARKUP)
    project.write("jobyard.toml", pool + 'capacity = "lots"')
    expect(page.locator("#pools")).to_contain_text("jobyard.toml:4")
    expect(page.locator("#lost")).to_be_hidden()


def test_a_folder_with_only_sweeps_reports_their_matrix_and_history(project, page):
    project.write("noise", MARKUP)
    script = f"#!/bin/sh\n#SBATCH -n 1\ncd '{project.path}'\ncat noise\ntest ! -e broken\n"
    project.write("tests/mount/job.sh", script)
    project.write("tests/plain/job.sh", "#!/bin/sh\n#SBATCH -n 1\ntrue\n")
    sweep = "exercise", "mount", "plain", "-t", "tests", "-w", "sweeps"
    project.jobyard(*sweep)
    project.write("broken")
    project.jobyard(*sweep, expect=1)
    project.jobyard("report", "-w", "sweeps")
    page.goto((project / "report.html").as_uri())
    expect(page.locator(".matrix th")).to_have_text(["Resource", "mount", "plain"])
    expect(page.locator(".matrix .state")).to_have_text(["fail", "pass"])
    expect(page.locator(".matrix small")).to_have_text(["was pass", "passed 1 of 2"])
    expect(page.locator(".columns span").last).to_have_accessible_name(re.compile("1 of 2 passed"))
    expect(page.locator("#exerciser pre")).to_have_text(MARKUP)
    expect(page.locator("#jobs")).to_be_hidden()
