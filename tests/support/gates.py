"""Jobs that wait until a test lets them end, for the tests of several clients in one folder."""

import os
import signal
import textwrap

from support.project import until

# gate NAME [OUTPUT]: note the start, wait for NAME.go, and fail if NAME.fail is there too.
_GATE = """\
#!/bin/sh
echo "start $1" >> events
for _ in $(seq 2400); do [ ! -e "$1.go" ] || break; sleep 0.05; done
echo "end $1" >> events
[ ! -e "$1.fail" ] || exit 3
[ -z "$2" ] || echo "$1" > "$2"
"""
_JOB = """
def job(name, *needs, **more):
    wf.job(name, input=list(needs), output=name, shell=f"gate {name} {{output}}", **more)
"""


class Gates:
    def __init__(self, project):
        self.project = project
        program = project.path.parent / "bin/gate"
        program.parent.mkdir(exist_ok=True)
        program.write_text(_GATE)
        program.chmod(0o755)
        project.env["PATH"] = f"{program.parent}:{project.env['PATH']}"

    def workflow(self, name, body):
        self.project.workflow(_JOB + textwrap.dedent(body), name)

    def open(self, *names):
        for name in names:
            self.project.write(f"{name}.go")

    @property
    def starts(self):
        return sorted(line[6:] for line in self.project.lines("events") if line[0] == "s")

    @property
    def most_at_once(self):
        running = most = 0
        for line in self.project.lines("events"):
            running += 1 if line[0] == "s" else -1
            most = max(most, running)
        return most

    def await_starts(self, *names):
        until(lambda: set(names) <= set(self.starts), 200)

    def start(self, *arguments, running=()):
        """Start a run, and return once it has planned and these jobs have started."""
        run = self.project.start(*arguments)
        until(lambda: "to run" in run.text or run.process.poll() is not None)
        assert "to run" in run.text, run.text
        self.await_starts(*running)
        return run

    def await_states(self, **states):
        until(lambda: states.items() <= self.project.states().items())

    @property
    def controller(self):
        return (self.project.json("status")["controller"] or {}).get("pid")

    def kill_controller(self):
        os.kill(pid := until(lambda: self.controller), signal.SIGKILL)
        until(lambda: self.controller != pid)
