"""What must hold for pilots on every site. A subclass gives the fixture `site`."""

import json
import shlex
from collections import Counter

from support.project import until
from support.site_runs import PATIENCE, await_events, gated, ran_once


def with_pilots(site, **options):
    options = {"listen": "127.0.0.1", **options}
    return ["--on", site, *(w for key, value in options.items() for w in ("-o", f"{key}={value}"))]


def journals(project):
    """The entries of each pilot that has joined, by its allocation's name."""
    found = {}
    for path in sorted((project / ".jobyard").glob("allocations/*/*.journal")):
        lines = path.read_text().split("\n")[:-1]
        entries = [json.loads(line.partition(" ")[2]) for line in lines if line]
        if any("offer" in entry for entry in entries):
            found[f"{path.parent.name}/{path.stem}"] = entries
    return found


def offers(project):
    entries = journals(project).values()
    return [entry["offer"] for each in entries for entry in each if "offer" in entry]


def pid_of(offer):
    return int(offer["process"].split()[-2])


def short_jobs(project, number, pause=0):
    """Each body adds its number to the file `bodies`."""
    bodies = shlex.quote(str(project / "bodies"))
    command = f"sleep {pause}; echo {{wildcards.i}} | tee -a {bodies} > {{output}}"
    project.workflow(f"""
        wf.rule("one", output="out/{{i}}", shell={command!r})
        wf.target(expand("out/{{i}}", i=range({number})))
    """)


def assert_each_ran_once(project, number):
    assert Counter(project.lines("bodies")) == Counter(map(str, range(number)))
    assert all(project.read(f"out/{i}") == f"{i}\n" for i in range(number))


class PilotRuns:
    def test_many_short_jobs_share_a_few_allocations(self, project, site):
        project.write("seed.txt", "7")
        project.workflow("""
            wf.rule("one", input="seed.txt", output=temp("out/{i}"),
                    shell="echo said {wildcards.i}; expr $(cat {input}) + {wildcards.i} > {output}")

            @wf.job("sum", input=expand("out/{i}", i=range(60)), output="sum.txt")
            def add(job):
                job.output[0].write_text(str(sum(int(path.read_text()) for path in job.input)))
        """)
        project.run(*site, "--pilots", 2, seconds=PATIENCE)
        assert project.read("sum.txt") == str(sum(7 + i for i in range(60)))
        assert project.jobyard("logs", "one[i=41]").stdout == "said 41\n"
        joined = journals(project).values()  # one may have come after the last job
        used = [each for each in joined if any("job" in entry for entry in each)]
        assert len(used) == len({j["native_id"] for j in project.jobs().values()})
        assert 1 <= len(joined) <= 2
        assert "Nothing to do" in project.run(*site).stdout

    def test_a_pilot_rejoins_a_restarted_controller(self, project, site):
        project.workflow(f"""
            wf.job("first", output="a", shell={gated(project, "first") + "; echo 1 > a"!r})
            wf.job("second", input="a", output="b", shell="cp a b")
        """)
        killed = project.start(*site)
        await_events(project, "start first")
        until(lambda: project.jobs()["first"]["state"] == "running", PATIENCE)
        killed.kill()
        project.write("first.go")
        await_events(project, "end first")
        project.run(*site, seconds=PATIENCE)
        assert ran_once(project, "first")
        assert project.read("b") == "1\n"
        assert len(journals(project)) == 1
