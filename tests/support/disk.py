"""A workflow whose jobs measure the temporary files that are on the disk."""

MEASURE = "echo $(find tmp .jobyard/aside -type f -exec cat {} + 2>/dev/null | wc -c) >> usage"


def pairs(size=None, make="true", use="true", also=()):
    """Six producers of 1,000 bytes, each with one consumer."""
    write = f"head -c 1000 /dev/zero > {{output}}; {MEASURE}; {make}"
    return (
        f'wf.rule("make", output=temp("tmp/{{n}}", size={size}), shell={write!r})\n'
        f'wf.rule("use", input=["tmp/{{n}}", {also!r}], output="out/{{n}}",\n'
        f"        shell={use + '; touch {output}'!r})\n"
        'wf.target(expand("out/{n}", n=range(6)))\n'
    )


def peak(project):
    """Since the last call."""
    lines = project.lines("usage")
    project.write("usage")
    return max(map(int, lines))
