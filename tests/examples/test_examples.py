"""The examples against the same commands run by hand, on real data."""

import os
import re
import shutil
import subprocess
from collections import Counter
from pathlib import Path

from support.examples import EXAMPLES, real_data, require_tools, variants


def copy_of(name, tmp_path):
    """In a folder whose name needs quoting."""
    copy = tmp_path / "my data"
    copy.mkdir()
    for path in real_data(name).iterdir():
        shutil.copyfile(path, copy / path.name)
    return copy


def jobs_run(project, example, data, *arguments):
    before = Counter(attempt["job"] for attempt in project.history())
    project.run(EXAMPLES / example / "workflow.py", "--set", f"data={data}", *arguments)
    return set(Counter(attempt["job"] for attempt in project.history()) - before)


def by_hand(script, folder, **variables):
    env = os.environ | {"LC_ALL": "C"} | {name: str(value) for name, value in variables.items()}
    command = ["bash", "-euo", "pipefail", "-c", script]
    return subprocess.check_output(command, cwd=folder, env=env, text=True)


def check_word_counts(project, data):
    script = r"""tr -cs A-Za-z '\n' | tr A-Z a-z | grep . | sort | uniq -c"""
    for book in data.glob("*.txt"):
        counted = by_hand(f'cat "$book" | {script}', data, book=book)
        expected = [line.split()[::-1] for line in counted.splitlines()]
        assert [line.split("\t") for line in project.lines(f"counts/{book.stem}.tsv")] == expected
    ranked = by_hand(f"awk 1 *.txt | {script} | sort -k1,1nr -k2", data).splitlines()[:20]
    assert len(ranked) == 20
    assert project.lines("top.tsv") == ["\t".join(line.split()[::-1]) for line in ranked]


def test_wordcount(project, tmp_path):
    data = copy_of("books", tmp_path)
    books = [path.stem for path in data.glob("*.txt")]
    everything = {f"{rule}[book={book}]" for rule in ("words", "count") for book in books}
    assert jobs_run(project, "wordcount", data) == everything | {"top"}
    check_word_counts(project, data)
    assert not list((project / "words").glob("*"))
    assert jobs_run(project, "wordcount", data) == set()

    with open(data / "isles.txt", "a") as book:
        book.write("The end of the journey.\n")
    assert jobs_run(project, "wordcount", data) == {"words[book=isles]", "count[book=isles]", "top"}
    check_word_counts(project, data)

    assert jobs_run(project, "wordcount", data, "--set", "top=3") == {"top"}
    assert len(project.lines("top.tsv")) == 3


def test_wordcount_on_the_files_of_the_demo(project):
    library = Path(os.__file__).parent / "json"
    jobs_run(project, "wordcount", library, "--set", "suffix=.py")
    text = b"\n".join(path.read_bytes() for path in library.glob("*.py"))
    words = Counter(word.decode() for word in re.findall(rb"[a-z]+", text.lower()))
    top = dict(line.split("\t") for line in project.lines("top.tsv"))
    assert top == {word: str(words[word]) for word in top}
    assert list(map(int, top.values())) == [n for _, n in words.most_common(20)]


def test_a_folder_without_data_is_refused(project):
    for example in "wordcount", "variants":
        workflow = EXAMPLES / example / "workflow.py"
        assert "nowhere" in project.run(workflow, "--set", "data=nowhere", expect=2).stderr


CALL_BY_HAND = r"""
    if [ ! -e ref.fa ]; then cp "$data"/*.fa ref.fa; bwa index ref.fa; samtools faidx ref.fa; fi
    for sample in a.chr21 b.chr21; do
        bwa mem -K 10000000 -R "@RG\tID:$sample\tSM:$sample" ref.fa "$data/$sample".[12].fq |
            samtools sort -o $sample.bam
    done
    bcftools mpileup -Ou -f ref.fa a.chr21.bam b.chr21.bam | bcftools call -mv
"""


def check_calls(project, data, folder):
    expected = variants(by_hand(CALL_BY_HAND, folder, data=data).splitlines())
    assert len(expected) > 10
    assert variants(project.lines("calls.vcf")) == expected
    for bam in "a.chr21.bam", "b.chr21.bam":
        view = f"samtools view {bam} | cksum"
        assert by_hand(view, project / "mapped") == by_hand(view, folder)


def test_variants(project, tmp_path):
    require_tools("bwa", "samtools", "bcftools")
    data = copy_of("chr21", tmp_path)
    ran = jobs_run(project, "variants", data)
    assert ran == {"index", "map[sample=a.chr21]", "map[sample=b.chr21]", "call"}
    check_calls(project, data, tmp_path)
    assert jobs_run(project, "variants", data) == set()
    assert jobs_run(project, "variants", data, "--set", "cores=2") == set()

    for reads in data.glob("b.chr21.?.fq"):
        reads.write_text("".join(reads.read_text().splitlines(keepends=True)[:8000]))
    assert jobs_run(project, "variants", data) == {"map[sample=b.chr21]", "call"}
    check_calls(project, data, tmp_path)
