"""Short workflows whose jobs note that they have run."""

import textwrap

_STEP = """
def step(name, source, output, command="cp {input} {output}"):
    wf.rule(name, input=source, output=output, shell=f"echo {name} >> ran; {command}")
"""


def write_steps(project, body):
    project.workflow(_STEP + textwrap.dedent(body))


def ran(project, *arguments):
    """The jobs that one more run starts, in order."""
    project.write("ran")
    project.run(*arguments)
    return project.lines("ran")
