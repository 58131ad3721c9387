"""What a user does to a project over time, and what must hold after each run."""

import os
import shutil
import signal
import subprocess
from collections import Counter
from pathlib import Path
from random import Random

from history import model
from support.project import until

LONG_AGO = 1_600_000_000


class Story:
    def __init__(self, project, seed):
        self.project, self.random, self.lines = project, Random(seed), []
        self.rules = model.random_rules(self.random)
        self.options = model.options(self.rules)
        self.choices = {name: values[0] for name, values in self.options.items()}
        self.flags = []
        self.versions = []  # the choices at each run
        self.written, self.said = {}, ""
        self.clock = LONG_AGO
        self.made_from = {}  # by output: the basis of its last whole run
        self.program_of = {}  # by output: the program that made it, or that the user vouched for
        self.starts = Counter()
        self.unrecorded = set()  # outputs that were there when the state folder was deleted
        self.unseen = set()  # those that were not, so that nobody knows what their readers read
        self.renewals = Counter()  # by output: the runs that count, whatever came of them
        self.cleaned = set()
        self.unchecked = set()  # outputs of a killed run, whose inputs the next has yet to check
        self.outside = project.path.parent
        (self.outside / "bin").mkdir()
        shutil.copy(Path(__file__).with_name("emit"), self.outside / "bin")
        project.env["PATH"] = f"{self.outside}/bin:{project.env['PATH']}"
        self.save()

    def live(self, runs):
        events = {
            self.edit: 12,
            self.switch: 3,
            self.revert: 2,
            self.touch: 2,
            self.delete: 3,
            self.clean: 1,
            self.relocate: 2,
            self.delete_state: 0.5,
        }
        self.run()
        for _ in range(runs - 2):
            for event in self.random.choices(
                list(events), events.values(), k=self.random.randint(1, 3)
            ):
                event()
            if self.random.random() < 0.3:
                self.disturbed_run()
            elif self.random.random() < 0.15:
                self.run(self.random.choice(list(self.jobs())))
            else:
                self.run()
        self.run()

    def tell(self):
        return "\n".join(
            [self.written["workflow.py"], f"In {self.project.path}:", *self.lines, self.said]
        )

    # What the user does between runs

    def edit(self, names=None):
        name = self.random.choice(names or list(self.options))
        old = self.choices[name]
        self.choices[name] = self.random.choice([one for one in self.options[name] if one != old])
        keeps_time = name.startswith("data") and self.random.random() < 0.3
        how = ", keeping the file's time" * keeps_time
        self.lines.append(f"change '{name}' from '{old}' to '{self.choices[name]}'{how}")
        self.save(keeps_time)
        return name

    def switch(self):
        self.edit(["out", "out", "config", "samples"])

    def revert(self):
        number = self.random.randrange(len(self.versions))
        self.lines.append(f"go back to the choices of run {number}")
        self.choices = dict(self.versions[number])
        self.save()

    def touch(self):
        paths = [path for path in (*self.written, *self.jobs()) if self.exists(path)]
        paths = self.random.sample(paths, self.random.choice([1, 5, len(paths)]))
        self.lines.append(f"touch {' '.join(paths)}")
        for path in paths:
            self.clock += 1
            os.utime(self.project / path, (self.clock, self.clock) if ".py" in path else None)
        self.doubt_unchecked()

    def delete(self, spared=None):
        output = self.random.choice([path for path in self.jobs() if path != spared])
        self.lines.append(f"rm -rf {output}")
        subprocess.run(["rm", "-rf", self.project / output], check=True)
        return output

    def clean(self):
        jobs = self.jobs()
        linked = {path for job in jobs.values() if job.rule.form == "link" for path in job.makers}
        job = self.random.choice(list(jobs.values()))
        is_known = self.choices == self.versions[-1] and job.output in self.made_from
        if is_known and self.exists(job.output) and job.output not in linked | self.unrecorded:
            name = model.rule_name(job.rule, self.choices)
            name += f"[s={job.sample}]" * job.rule.is_per_sample
            self.jobyard("clean", name)
            self.cleaned.add(job.output)

    def relocate(self):
        command = self.random.choice([["cp", "-RP"], ["cp", "-a"], ["mv"]])
        place = self.outside / f"project-{len(self.lines)}"
        self.lines.append(
            f"{' '.join(command)} {self.project.path.name} {place.name}, and go there"
        )
        subprocess.run([*command, self.project.path, place], check=True)
        self.project.path = place
        if "-RP" in command:
            self.doubt_unchecked()
        for cache in list(place.rglob("__pycache__")):  # Python tells edits apart by the second
            shutil.rmtree(cache)

    def doubt_unchecked(self):
        """An input with a new time may have held something else while its job ran."""
        for output in self.unchecked:
            self.made_from.pop(output, None)

    def delete_state(self):
        self.lines.append("rm -rf .jobyard")
        shutil.rmtree(self.project / ".jobyard", ignore_errors=True)
        self.unrecorded = set(filter(self.exists, self.starts))
        self.unseen = set(self.starts) - self.unrecorded
        self.made_from.clear()
        self.cleaned.clear()

    def save(self, keeps_time=False):
        """Write the files that the choices have changed, each older than any output."""
        files = model.user_files(self.rules, self.choices)
        for name in {**self.written, **files}:
            if (text := files.get(name)) == self.written.get(name):
                continue
            path = self.project / name
            self.clock += 1
            time = path.stat().st_mtime_ns if keeps_time and path.exists() else self.clock * 10**9
            if text is None:
                path.unlink()
                continue
            path.parent.mkdir(exist_ok=True)
            draft = self.outside / "draft"
            if isinstance(text, model.Link):
                draft.symlink_to(text)
            else:
                draft.write_text(text)
                draft.chmod(0o755 if text.startswith("#!") else 0o644)
                os.utime(draft, ns=(time, time))
            draft.replace(path)
        self.written = files
        self.project.env["FLAVOUR"] = self.choices.get("variable", "")

    # Runs

    def run(self, *targets):
        jobs = self.jobs(*targets)
        missing = self.begin(jobs)
        reply = self.jobyard(*self.command(), "-j", 2, *targets)
        if answer := self.answer(reply.status, reply.text, jobs):
            reply = self.jobyard(*self.command(), "-j", 2, *targets, answer)
        assert reply.status == 0, reply.text
        ran = self.take_log()
        wanted = targets or model.default_targets(self.rules, self.choices)
        self.check_contents(jobs, wanted)
        self.check_contents(jobs, [one for one in jobs if not self.may_be_absent(jobs[one])])
        self.check_need(jobs, wanted, ran, missing)

    def disturbed_run(self):
        """Stop a job half way, and meanwhile kill something or change something."""
        jobs, targets = self.jobs(), model.default_targets(self.rules, self.choices)
        due = [one for one in jobs if self.made_from.get(one) != self.basis(jobs[one])]
        if not due or self.open_questions(jobs):
            return self.run()
        missing = self.begin(jobs)
        paused, point = self.random.choice(due), self.random.choice(["before", "after"])
        (self.outside / "pause").write_text(f"{point} {paused}")
        self.lines.append(f"start a run, and pause {paused} {point} it reads")
        run = self.project.start(*self.command()[1:], "-j", 1)
        until(lambda: (self.outside / "paused").exists() or run.process.poll() is not None)
        kind = self.random.choice(["kill", "data", "code", "code", "delete"])
        if run.process.poll() is not None:
            kind = "nothing"
        upset = self.disturb(kind, run, jobs, paused)
        for name in "pause", "paused":
            (self.outside / name).unlink(missing_ok=True)
        status = run.process.wait(120)
        until(lambda: not self.project.processes())
        self.lines.append(f"the run exits with {status}")
        self.said = run.text
        assert status == 0 or kind == "kill" or (upset and status == 1), run.text
        ran, now = self.take_log(), self.jobs()
        # A job that imports it in its body has the new module, and one that came with it the old.
        bodies = {job.rule.body for job in jobs.values()}
        is_split = self.has_changed("module of functions") and bodies >= {*model.FUNCTIONS}
        if status == 0 and not is_split:
            # With the code of its start or of its end, but with the data of its end.
            is_as_planned = kind == "code" and not self.wrong_contents(jobs, targets)
            self.check_contents(jobs if is_as_planned else now, targets)
        self.check_need(jobs, targets, ran, missing, upset, is_whole=status == 0)
        self.unchecked.update(ran if status == -signal.SIGKILL else ())
        return None

    def disturb(self, kind, run, jobs, paused):
        """Returns the outputs whose jobs may run again because of it."""
        upset = set()
        if kind == "kill":
            victim = self.random.choice(["the controller", "everything", "Ctrl-C"])
            self.lines.append(f"  kill: {victim}")
            run.signal(signal.SIGINT if victim == "Ctrl-C" else signal.SIGKILL)
            run.process.wait(120)
            if victim == "everything":
                for worker in self.project.workers():
                    worker.kill()
                until(lambda: not self.project.kill_processes())
            return set() if victim == "the controller" else {paused}
        if kind == "delete":
            upset = {self.delete(spared=paused)}
        elif kind != "nothing":
            fixed = "out", "samples", "variable", "program", "program build"
            names = [one for one in self.options if one.startswith("data") == (kind == "data")]
            name = self.edit([one for one in names if one not in fixed])
            now = self.jobs()
            upset = {one for one in jobs if jobs[one].basis != now[one].basis}
            if kind == "data" or name.endswith(("script", "module", "comment")):
                upset.add(paused)  # a file was replaced under it, even if by the same text
        for job in jobs.values():
            if upset.intersection(job.makers):
                upset.add(job.output)
        return upset

    def begin(self, jobs):
        """Returns the outputs that are missing, or that have no record and look out of date."""
        self.lines.append(f"-- run {len(self.versions)}")
        self.versions.append(dict(self.choices))
        self.unchecked.clear()
        outdated = {one for one in self.unrecorded & set(jobs) if self.is_outdated(one, jobs)}
        return outdated.union(output for output in jobs if not self.exists(output))

    def is_outdated(self, output, jobs):
        upstream = [output]
        for one in upstream:
            upstream += [maker for maker in jobs[one].makers if not self.exists(maker)]
        inputs = [path for one in upstream for path in jobs[one].inputs]
        newest = output + "/part.txt" * (jobs[output].rule.form == "folder")
        find = "find", "-L", *inputs, "-newer", newest
        return bool(subprocess.run(find, cwd=self.project.path, capture_output=True).stdout)

    def command(self):
        return "run", *self.flags, "--set", f"out={self.choices['out']}", "--config", "config.toml"

    def jobyard(self, *arguments):
        reply = self.project.jobyard(*arguments, expect=None)
        self.lines.append(f"jobyard {' '.join(map(str, arguments))}: exit {reply.status}")
        self.said = reply.text
        return reply

    def open_questions(self, jobs):
        """The outputs that a run may ask about."""
        return [
            output
            for output in jobs
            if output in self.unrecorded
            or self.program_of.get(output) not in (None, self.program())
        ]

    def answer(self, status, text, jobs):
        """Keep the results in question if the user knows them to be right, or else remake them."""
        if status != 2 or "--keep" not in text:
            return None
        asked = self.open_questions(jobs)
        assert asked, f"there was nothing to ask:\n{text}"
        assert not self.project.lines("ran.log")[self.starts.total() :], (
            "it ran jobs, and then asked"
        )
        is_same_program = all(
            self.program_of.get(one, self.program())[0] == self.program()[0] for one in asked
        )
        unrecorded = [one for one in asked if one in self.unrecorded and self.exists(one)]
        if is_same_program and not self.wrong_contents(jobs, unrecorded):
            return "--keep"
        for output in asked:
            self.made_from.pop(output, None)
        self.unrecorded.difference_update(asked)
        return "--remake"

    def take_log(self):
        ran = self.project.lines("ran.log")[self.starts.total() :]
        self.lines.append(f"  ran: {' '.join(ran) or 'nothing'}")
        self.starts.update(ran)
        self.renewals.update(one for one in ran if one.endswith(".flag") or one in self.unseen)
        self.unseen.difference_update(ran)
        return ran

    # What must hold

    def check_contents(self, jobs, outputs):
        wrong = self.wrong_contents(jobs, outputs)
        assert not wrong, f"these differ from a clean build (found, expected): {wrong}"

    def check_need(self, jobs, targets, ran, missing, upset=(), is_whole=True):
        """Every job that ran had a reason. Then note what each was made from."""
        for output, count in Counter(ran).items():
            assert output in jobs, f"{output} was made, and is not wanted"
            job = jobs[output]
            readers = [one for one in ran if output in jobs[one].makers]
            if self.may_be_absent(job):
                is_awaited = not is_whole and any(output in one.makers for one in jobs.values())
                is_wanted = bool(readers) or output in targets or is_awaited
                is_lacking = is_wanted and (output in missing or bool(upset))
            else:
                is_lacking = output in missing
            if output in self.unrecorded:
                before = list(job.makers)
                for one in before:
                    before += jobs[one].makers
                has_changed = any(maker in ran for maker in before)
            else:
                has_changed = self.made_from.get(output) != self.basis(job)
            assert is_lacking or has_changed or output in upset, f"{output} was made needlessly"
            # It goes when its readers are found up to date, and one may then be wanted back.
            has_absent_reader = any(self.may_be_absent(jobs[one]) for one in readers)
            is_remade = job.rule.is_temporary and (upset or has_absent_reader)
            assert count == 1 or output in upset or is_remade, f"{output} was made {count} times"
        for output, job in jobs.items():
            if output in ran or output in self.unrecorded:
                self.made_from[output] = self.basis(job)
            if job.rule.body == "program" and (output in ran or is_whole):
                self.program_of[output] = self.program()
            if output in upset:
                self.made_from.pop(output, None)
        self.unrecorded.difference_update(jobs)
        self.cleaned.difference_update(ran)

    def wrong_contents(self, jobs, outputs):
        found = {output: (self.text_of(jobs[output]), jobs[output].text) for output in outputs}
        return {output: pair for output, pair in found.items() if pair[0] != pair[1]}

    def text_of(self, job):
        path = job.output + {"folder": "/part.txt", "flag": ".db"}.get(job.rule.form, "")
        return self.project.read(path) if self.exists(path) and self.exists(job.output) else None

    def basis(self, job):
        return job.basis, [self.renewals[maker] for maker in job.makers]

    def may_be_absent(self, job):
        return job.rule.is_temporary or job.output in self.cleaned

    def jobs(self, *targets):
        targets = targets or model.default_targets(self.rules, self.choices)
        return model.clean_build(self.rules, self.choices, targets)

    def has_changed(self, name):
        return self.choices.get(name) != self.versions[-1].get(name)

    def program(self):
        return self.choices.get("program"), self.choices.get("program build")

    def exists(self, path):
        return (self.project / path).exists()
