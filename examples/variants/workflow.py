"""Map paired reads with bwa, and call variants in all samples together with bcftools."""

from pathlib import Path

from jobyard import Workflow, expand, glob_wildcards

wf = Workflow(config={"cores": 1})
data = Path(str(wf.config["data"]))
samples = glob_wildcards(data / "{sample}.1.fq").sample
references = list(data.glob("*.fa"))
if not samples or len(references) != 1:
    raise SystemExit(f"{data} needs one reference NAME.fa, and reads SAMPLE.1.fq and SAMPLE.2.fq")

# The tools write their indexes beside the reference, so they get a copy.
REFERENCE = "reference/genome.fa"
INDEX = expand(REFERENCE + ".{part}", part=["amb", "ann", "bwt", "pac", "sa", "fai"])

wf.rule(
    "index",
    input=references,
    output={"fasta": REFERENCE, "index": INDEX},
    shell="""
        cat {input} > {output.fasta}
        bwa index {output.fasta}
        samtools faidx {output.fasta}
    """,
)

wf.rule(
    "map",
    input={
        "fasta": REFERENCE,
        "index": INDEX,
        "reads": [data / "{sample}.1.fq", data / "{sample}.2.fq"],
    },
    output="mapped/{sample}.bam",
    cores=wf.config["cores"],
    memory="1G",
    # -K fixes the batch size, so that the result does not depend on the cores.
    shell=r"""
        bwa mem -t {cores} -K 10000000 -R '@RG\tID:{wildcards.sample}\tSM:{wildcards.sample}' \
            {input.fasta} {input.reads} | samtools sort -T {scratch}/sort -o {output}
    """,
)

wf.rule(
    "call",
    input={"fasta": REFERENCE, "index": INDEX, "bams": expand("mapped/{s}.bam", s=samples)},
    output="calls.vcf",
    shell="bcftools mpileup -Ou -f {input.fasta} {input.bams} | bcftools call -mv -o {output}",
)

wf.target("calls.vcf")
