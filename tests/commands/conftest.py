import pytest


@pytest.fixture
def pipeline(project):
    """Two counts and their total. A count waits while `NAME.wait` exists; `NAME.bad` fails it."""
    project.write("a.txt", "one two\n")
    project.write("b.txt", "three\n")
    project.workflow("""
        wf.rule("count", input="{x}.txt", output="{x}.n", shell='''
            echo counting {wildcards.x}
            wc -w < {input} | tr -d ' ' > {output}
            while test -e {wildcards.x}.wait; do sleep 0.05; done
            if test -e {wildcards.x}.bad; then echo it broke >&2; exit 3; fi
            echo counted''')
        wf.rule("total", input=["a.n", "b.n"], output="total", shell="cat {input} > {output}")
    """)
    return project
