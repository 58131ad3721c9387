"""A large graph that is up to date is recognised without its records, and no change slips by."""

import time

from support.project import until

WORKFLOW = """
    wf.rule("many", output="out/{i}", shell="touch {output}")
    wf.job("copy", input="source", output="copy", shell="cp source copy; sh a.sh; tool",
           params={"word": wf.config.get("word", "a")}, env=read_samples("sheet.csv")["0"])
    wf.target(expand("out/{i}", i=read_samples("sheet.csv")))
"""


def test_every_kind_of_change_is_seen_after_a_run_that_skipped_the_store(project):
    project.workflow(WORKFLOW)
    project.write("source", "one")
    project.write("sheet.csv", sheet := "id,kind\n" + "".join(f"{i},a\n" for i in range(1000)))
    project.write("a.sh", ". ./b.sh")
    project.write("b.sh")
    for version in "12":
        (folder := project.path.with_name(version)).mkdir()
        (folder / "tool").write_text(f"#!/bin/sh\necho {version}")
        (folder / "tool").chmod(0o755)
    project.env["PATH"] = f"{project.path.with_name('1')}:{project.env['PATH']}"
    database = project / ".jobyard/state.db"

    def settle():
        files = project / "source", project / "b.sh", folder / "tool"
        until(lambda: time.time() - max(one.stat().st_ctime for one in files) > 2.1)
        project.run("-q")
        stamp = database.stat().st_mtime_ns
        assert "Nothing to do: 1,001 jobs" in project.run().stdout
        assert database.stat().st_mtime_ns == stamp

    settle()
    (project / "out/7").unlink()
    assert "done many[i=7]" in project.run("-v").stdout
    settle()
    usual, project.env = project.env, project.env | {"PATH": f"{folder}:{project.env['PATH']}"}
    assert "program tool changed" in project.run(expect=2).text
    project.env = usual
    settle()
    project.write("b.sh", ":")
    assert "done copy" in project.run("-v").stdout
    settle()
    project.write("source", "two")
    assert "done copy" in project.run("-v").stdout
    settle()
    assert "done many[i=9]" in project.run("-v", "--force", "many[i=9]").stdout
    settle()
    assert "done copy" in project.run("-v", "--set", "word=b").stdout
    assert "done copy" in project.run("-v").stdout  # as when remembered, but the store is not
    settle()
    project.workflow(WORKFLOW.replace("cp source", "cp -p source"))
    assert "done copy" in project.run("-v").stdout
    settle()
    project.write("sheet.csv", sheet.replace("\n0,a", "\n0,b"))
    assert "done copy" in project.run("-v").stdout
    settle()
    project.write("sheet.csv", project.read("sheet.csv") + "007,a")
    assert "done many[i=007]" in project.run("-v").stdout
