"""What `jobyard shell --on` must do on every site that has it."""


def works_in_an_allocation(project, site, script=""):
    """Returns what `script` printed there."""
    project.workflow("""
        wf.rule("work", output="out", cores=2, env={"WORD": "it's"},
                shell='echo "$WORD $JOBYARD_CORES $FROM_PREAMBLE $JOBYARD_NODE" >{output}')
    """)
    options = *site, "-o", "preamble=export FROM_PREAMBLE=yes"
    reply = project.jobyard(
        "shell", "out", *options, stdin=f"run-job\n{script}\nexit 5\n", expect=5
    )
    *words, node = project.read("out").split()
    assert words == ["it's", "2", "yes"] and node
    assert not list((project / ".jobyard/shells").iterdir())
    return reply.stdout
