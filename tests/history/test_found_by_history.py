"""Faults that random histories have found. A seed's story shifts whenever the test changes."""

import pytest
from support.project import until


@pytest.mark.parametrize("part", ["'parts/a'", "temp('parts/a')"])
def test_an_output_deleted_from_a_folder_under_its_reader_is_made_again(project, part):
    project.workflow(f"""
        wf.rule("part", output={part}, shell="echo a > {{output}}")
        wf.rule("gather", input="parts", output="all",
                shell="touch ../waiting; until [ -e ../go ]; do sleep 0.02; done; ls parts > all")
        wf.target("all")
    """)
    run = project.start()
    until((project / "../waiting").exists)
    (project / "parts/a").unlink()
    project.write("../go")
    run.finish()
    assert project.read("all") == "a\n"
