"""A group, a pipeline and a graph that grows, to be tried on any site."""

RULES = """
wf.rule("first", input="in", output=temp("first/{n}"), group="g", time="1m",
        shell="cp {input} {output}")
wf.rule("second", input=expand("first/{n}", n=[1, 2]), output="second", group="g",
        time="2m", retries=1, backoff=0,
        shell="echo said {attempt}; cat {input} >{output}; [ {attempt} = 2 ]")
wf.rule("third", input="second", output="third", group="g", time="1m",
        shell="wc -l <{input} >{output}")

wf.rule("write", input="in", output=[pipe("the stream"), "side"], retries=1, backoff=0,
        shell="touch side; cat {input} >{output[0]}; [ {attempt} != 1 ]")
wf.rule("sort", input="the stream", output="sorted",
        shell="[ -p {input} ]; sort {input} >{output}")

wf.rule("split", input="in", output=temp(directory("parts")), decides=True,
        shell="mkdir parts; for w in $(cat in); do echo $w >parts/$w; done")
wf.rule("join", output="joined", shell="cat {input} >{output}",
        input=lambda w: sorted(wf.outputs_of("split")[0].iterdir()))
"""


def try_them(project, *site, seconds=180):
    project.write("in", "b\na\n")
    project.workflow(RULES)
    project.run(*site, seconds=seconds)
    made = [project.read(name).strip() for name in ("third", "sorted", "joined")]
    assert made == ["4", "a\nb", "a\nb"] and (project / "side").exists()
    assert not any((project / name).exists() for name in ("first/1", "the stream", "parts"))
    ran = {f"{one['job']} {one['attempt']}" for one in project.history()}
    assert sorted(ran) == [
        *("first[n=1] 1", "first[n=2] 1", "join 1", "second 1", "second 2"),
        *("sort 1", "sort 2", "split 1", "third 1", "write 1", "write 2"),
    ]
    assert project.jobyard("logs", "second").stdout == "said 2\n"
    assert "Nothing to do" in project.run(*site).text
