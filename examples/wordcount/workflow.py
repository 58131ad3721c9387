"""Count the words in each text of a folder, and find the commonest."""

from collections import Counter
from pathlib import Path

from jobyard import Workflow, expand, temp

wf = Workflow(config={"suffix": ".txt", "top": 20})
data, suffix = Path(str(wf.config["data"])), wf.config["suffix"]
books = sorted(path.name.removesuffix(suffix) for path in data.glob("*" + suffix))
if not books:
    raise SystemExit(f"{data} has no *{suffix} files")

wf.rule(
    "words",
    input=data / ("{book}" + suffix),
    output=temp("words/{book}.txt"),
    shell="export LC_ALL=C; tr -cs A-Za-z '\\n' < {input} | tr A-Z a-z > {output}",
)

wf.rule(
    "count",
    input="words/{book}.txt",
    output="counts/{book}.tsv",
    shell="""LC_ALL=C sort {input} | uniq -c | awk '$2 != "" {print $2 "\\t" $1}' > {output}""",
)


@wf.rule(
    "top",
    input=expand("counts/{book}.tsv", book=books),
    output="top.tsv",
    params={"top": wf.config["top"]},
)
def top(job):
    totals = Counter()
    for path in job.input:
        for line in path.read_text().splitlines():
            word, number = line.split("\t")
            totals[word] += int(number)
    ranked = sorted(totals.items(), key=lambda item: (-item[1], item[0]))
    job.output[0].write_text("".join(f"{word}\t{n}\n" for word, n in ranked[: job.params.top]))


wf.target("top.tsv")
