"""The dashboard and the report, in real Chromium."""

import os
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from support.endings import GATED, hog
from support.gates import Gates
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
    expect(page.locator(".graph b")).to_have_text(
        ["quick", "slow", f"{MARKUP[:11]}…{MARKUP[-11:]}", "last"]
    )
    expect(page.locator(".graph .arrow")).to_have_count(4)
    expect(page.locator("#timeline details a")).to_have_text(["quick", "slow", MARKUP])
    expect(page.locator("#timeline rect.wasted")).to_have_count(2)
    expect(page.locator("#resources tr", has_text="slow")).to_contain_text("of 1G")
    expect(page.locator("#resources")).to_contain_text("By cause: exit code")
    expect(listed(page)).to_have_text([MARKUP, "last", "quick", "slow"])

    page.keyboard.press("/")
    page.keyboard.type("ONERROR")
    expect(listed(page)).to_have_text([MARKUP])
    page.keyboard.type(" la*")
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


def test_an_action_reaches_only_the_jobs_that_were_shown(project, page):
    project.workflow("""
        wait = "until [ -e go{wildcards.n} ]; do sleep 0.05; done; touch {output}"
        wf.rule("fit", output="fit/{n}", shell=wait)
        wf.rule("plot", input="fit/{n}", output="plot/{n}", shell="touch {output}")
        wf.target(expand("plot/{n}", n=range(4)))
    """)
    run = project.start("-j", 2)
    web = Dashboard(project)
    page.goto(f"{web.url}#state=running")
    expect(listed(page)).to_have_count(2)
    shown = listed(page).all_inner_texts()
    page.locator("#bulk button", has_text="Cancel 2…").click()
    expect(page.locator("#chosen")).to_have_text(f"fit, 2 jobs: {', '.join(shown)}")
    for name in shown:
        project.write(f"go{name[-2]}")
    others = [name for n in range(4) if (name := f"fit[n={n}]") not in shown]
    expect(listed(page)).to_have_text(others)
    page.locator("#go").click()
    expect(page.locator("body > .toast")).to_have_text("Nothing to cancel.")
    assert "cancelled" not in project.states().values()

    page.locator("#state").select_option("")
    project.jobyard("report")
    for address in page.url, (project / "report.html").as_uri():
        page.goto(address)
        for text, total in ("fit[n=", 4), ("plot", 4), ("*[n=1]", 2), ("./fit/3", 1), ("fit p*", 8):
            page.locator("#search").fill(text)
            expect(listed(page)).to_have_count(total)
    assert [job["id"] for job in project.json("status", "./fit/3")["jobs"]] == ["fit[n=3]"]
    run.kill()


def test_a_page_keeps_its_readers_place_and_stays_true(project, page):
    chatter = "seq 150; until [ -e more ]; do sleep 0.05; done; seq 151 900; "
    project.workflow(f"""
        wf.job("talk", shell={chatter + GATED!r}, cores=2, priority=9)
        wf.job("urgent", shell="true", priority=5)
        wf.job("big", shell="true", memory="1G")
        wf.job("later", shell="true", after=["big"])
    """)
    run = project.start("-j", 2, "--memory", "4G", "--wait")
    page.goto(Dashboard(project).url)
    page.locator("#search").fill("big")
    expect(listed(page)).to_have_text(["big"])
    listed(page).click()
    wait = (
        "waits for resources: it needs 1 core, 1G of memory, and the run has 0 of 2 cores, "
        "4G of 4G of memory free; ahead of it: talk (under way), then urgent (in line)"
    )
    expect(page.locator("#panel")).to_contain_text(wait)
    assert wait in project.jobyard("why", "big").stdout
    page.locator("#panel a", has_text="later").click()
    page.go_back()
    page.reload()
    expect(page.locator("#job-name")).to_have_text("big")
    project.jobyard("hold", "big")
    page.locator("#panel [data-action=release]").click()
    page.locator("[name=memory]").fill("64G")
    page.keyboard.press("Enter")
    refusal = "big needs 64G of memory, but the run has 4G"
    expect(page.locator("#problem")).to_contain_text(refusal)
    assert refusal in project.jobyard("release", "big", "--memory", "64G", expect=2).stderr
    page.locator("#back").click()
    page.go_back()
    expect(page.locator("#panel")).to_be_hidden()
    expect(page.locator("#search")).to_have_value("big")

    page.locator("#search").fill("talk")
    page.locator("#table a", has_text="talk").click()
    log = page.locator("#panel .log")
    expect(log).to_contain_text("150")
    log.evaluate("log => log.scrollTo(0, 100)")
    project.write("more")
    expect(page.locator("#panel .gap summary")).to_contain_text("670 lines more")
    assert log.inner_text().split() == [str(n) for n in range(1, 151)]
    assert log.evaluate("log => log.scrollTop") == 100
    log.evaluate("log => log.scrollTo(0, log.scrollHeight)")
    expect(log).to_contain_text("900")
    page.locator("#close").click()

    page.locator("#summary dd", has_text="local").dblclick()
    project.write("go")
    expect(page.locator("#summary")).to_contain_text("Only held jobs remain")
    expect(page.locator("#summary")).not_to_contain_text("Time left")
    run.kill()
    expect(page.locator("#summary")).to_contain_text("jobyard release, then jobyard run")
    assert page.evaluate("getSelection().toString()").strip() == "local"
    assert "`jobyard release`, then `jobyard run`" in project.jobyard("status").stdout


def test_each_failure_can_be_read_whole_and_the_largest_job_is_named(project, page):
    name = "align_" + "x" * 70
    project.workflow(f"""
        padding = ": " + "x" * 5000
        noise = "echo starting; echo no such genome; seq 600"
        command = f"{{padding}}; : the_tool; {{padding}}; {{noise}}; exit 1"
        wf.job("noisy", shell=command, priority=1)
        cases = {"0) " + hog(200) + "; exit 9;; [1-3]) exit 2;; [4-7]) exit $n;;"!r}
        command = "n={{wildcards.n}}; case $n in " + cases + " esac; touch {{output}}"
        wf.rule("{name}", output="o/{{n}}", memory="1G", shell=command)
        wf.target(expand("o/{{n}}", n=range(9)))
    """)
    told = project.run("-k", "noisy", name, expect=1).stderr
    assert "  | no such genome\n" in told and "  | [587 lines not shown]\n  | 591\n" in told
    project.jobyard("report")
    for address in (project / "report.html").as_uri(), Dashboard(project).url:
        page.goto(address)
        expect(page.locator("#attention")).to_contain_text(
            "no such genome\n1\n[593 lines not shown]"
        )
        page.locator("#attention a", has_text="and 2 more").click()
        expect(listed(page)).to_have_text([f"{name}[n={n}]" for n in (1, 2, 3)])
        cell = page.locator("#table td").first
        assert cell.evaluate("cell => cell.scrollWidth <= cell.clientWidth")
        page.locator("#more-trouble summary").click()
        expect(page.locator("#attention a.id:visible")).to_have_count(7)
        page.locator("#rule").click()
        page.locator("#order").select_option("memory")
        expect(listed(page).first).to_have_text(f"{name}[n=0]")
        largest = page.locator("#resources tr", has_text=name).locator("td").nth(2)
        expect(largest).to_have_text(re.compile(rf"2\d\d\S*M of 1G\s*{name}\[n=0\]"))
        page.locator("#attention a", has_text="noisy").click()
        expect(page.locator("#panel pre:visible").nth(2)).to_contain_text("no such genome")
        expect(page.locator("#panel .gap summary").last).to_contain_text("372 lines more")
        for fold in page.locator("#panel .gap summary").all():
            fold.click(position={"x": 5, "y": 5})
        texts = page.locator("#panel pre:visible").all_inner_texts()
        assert "the_tool" in texts[1]
        assert "\n".join(texts[3:]).split("\n")[2:] == [str(n) for n in range(1, 601)]
    with page.expect_popup() as opened:
        page.locator("#panel .whole").last.click()
    assert opened.value.inner_text("pre") == project.jobyard("logs", "noisy").stdout

    usage = project.json("history", "--summary", name)["rules"][0]
    assert usage["peak_memory_job"] == f"{name}[n=0]" and usage["suggested_memory"] > 200 << 20
    assert project.history("--sort", "memory")[0]["job"] == f"{name}[n=0]"
    project.jobyard("clean", "--logs")
    expect(page.locator("#panel")).to_contain_text("Its output was deleted")
    assert "noisy was deleted" in project.jobyard("logs", "noisy").stderr
    project.run("o/8")
    expect(page.locator("#summary")).to_contain_text("Jobs last ran for")
    expect(page.locator("#timeline h2")).to_contain_text("of run 1")


def test_the_dashboard_shows_every_run_in_its_folder(project, page):
    gates = Gates(project)
    name = project.jobyard("submit", "gate", "first").stdout.strip()
    page.goto(Dashboard(project).url)
    expect(page.locator("#summary .verdict")).to_have_text("Running")
    gates.workflow("b.py", "job('b1'); job('b2', 'b1')")
    run = gates.start("b.py", "-j2")
    expect(page.locator("#runs .id")).to_have_text(
        ["jobyard submit gate first", "jobyard run b.py -j2"]
    )
    expect(listed(page)).to_have_count(3)
    page.locator("#runs a", has_text="Run 2").click()
    expect(listed(page)).to_have_text(["b1", "b2"])
    page.locator("#runs a", has_text="Run 1").click()
    expect(listed(page)).to_have_text([name])
    gates.open("first", "b1", "b2")
    run.finish()
    expect(page.locator("#summary .verdict")).to_have_text("Done")
    expect(page.locator("#timeline h2")).to_contain_text("of runs 1, 2")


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
        page.locator("#order").select_option("time")
        expect(listed(page).first).to_have_text("fit[sample=1234,model=quadratic]")
        page.locator("#search").fill("node59")
        page.locator("#state").select_option("failed")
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
    script = f"#!/bin/sh\n#SBATCH -n 1\ncd '{project.path}'\ncat noise\n"
    script += "while [ -e slow ]; do sleep 0.05; done\ntest ! -e broken\n"
    project.write("tests/mount/job.sh", script)
    project.write("tests/plain/job.sh", "#!/bin/sh\n#SBATCH -n 1\ntrue\n")
    sweep = "exercise", "mount", "plain", "-t", "tests", "-w", "sweeps"
    project.jobyard(*sweep)
    project.write("broken")
    project.write("slow")
    running = project.start(*sweep[1:], command="exercise")
    page.goto(Dashboard(project, "-w", "sweeps").url)
    expect(page.locator("#summary .verdict")).to_have_text("Sweep running")
    expect(page.locator("#summary")).to_contain_text("2 tests for 1 node. Jobs ended so far: 1.")
    (project / "slow").unlink()
    running.finish(expect=1)
    project.jobyard("report", "-w", "sweeps")
    page.goto((project / "report.html").as_uri())
    expect(page.locator(".matrix th")).to_have_text(["Resource", "mount", "plain"])
    expect(page.locator(".matrix .state")).to_have_text(["fail", "pass"])
    expect(page.locator(".matrix small")).to_have_text(["was pass", "passed 1 of 2"])
    expect(page.locator(".columns span").last).to_have_accessible_name(re.compile("1 of 2 passed"))
    expect(page.locator("#exerciser pre")).to_have_text(MARKUP)
    expect(page.locator("#jobs")).to_be_hidden()
