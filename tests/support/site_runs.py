"""What must hold for whole runs on every site. A subclass gives the fixture `site`."""

WORDS = {"ash": "one two three", "b e'ch": "four", "çedar": "five six"}


class SiteRuns:
    def test_a_pipeline_gives_the_right_results(self, project, site):
        for name, text in WORDS.items():
            project.write(f"books/{name}.txt", text)
        project.workflow("""
            books = glob_wildcards("books/{book}.txt").book
            wf.rule("count", input="books/{book}.txt", output=temp("counts/{book}.txt"),
                    shell="echo counting; wc -w < {input} > {output}", memory="200M", time="5m")

            @wf.rule("total", input=expand("counts/{book}.txt", book=books), output="total.txt")
            def total(job):
                job.output[0].write_text(str(sum(int(path.read_text()) for path in job.input)))

            wf.job("announce", shell="echo finished", after=["total"], local=True)
            wf.target("total.txt")
        """)
        project.run(*site)
        assert project.read("total.txt") == "6"
        assert not list((project / "counts").iterdir())
        assert project.jobyard("logs", "count[book=ash]").stdout == "counting\n"
        assert "Nothing to do" in project.run(*site).stdout
