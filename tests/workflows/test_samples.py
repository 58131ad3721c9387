"""Sample sheets, as spreadsheets save them."""

import pickle

import pytest

from jobyard import JobyardError, expand, read_samples

ROWS = {
    "007": {"Read group": "é, 1", "Sample": "007", "dose": "1.50"},
    "NA": {"Read group": "", "Sample": "NA", "dose": ""},
}
COMMAS = 'Read group,Sample,dose\n"é, 1",007,1.50\n,NA,\n'
TABS = "Read group\tSample\tdose\r\né, 1\t007\t1.50\r\n\tNA\r\n"


@pytest.fixture
def read(tmp_path):
    def read(data, **options):
        (tmp_path / "s.csv").write_bytes(data if isinstance(data, bytes) else data.encode())
        return read_samples(tmp_path / "s.csv", **options)

    return read


@pytest.mark.parametrize(
    "data",
    [
        COMMAS,
        COMMAS.encode("utf-8-sig"),
        COMMAS.replace("\n", "\r"),
        TABS.encode("utf-16"),
        ";;;;\n;Read group;Sample;dose;\n;é, 1;007;1.50;\n;;;;\n;;NA;;",
        "sep=|\r\nRead group|Sample|dose\r\né, 1|007|1.50\r\n|NA|\r\n",
        '# a remark; b\n\nRead group , Sample ,dose\n "é, 1" , ="007"\xa0,1.50\n\n,NA\n# end',
        "Study 12;;\n\nRead group;Sample;dose\né, 1;007;1.50\n;NA;\n",
        "Study 12, spring\nRead group;Sample;dose\né, 1;007;1.50\n;NA;\n",
        "Study 12, spring, lab 2\n" + COMMAS,
        "Sample sheet of the study\n" + COMMAS + "Read group,Sample,dose\n",
        "# " + TABS,
        f"```csv\n{COMMAS}```",
        '# name, and so,"on\n' + COMMAS,
        "| Read group | Sample | dose |\n|---|:-:|---|\n| é, 1 | 007 | 1.50 |\n| | NA | |",
        ',Read group,Sample,dose\n0,"é, 1",007,1.50\n5,,NA,\n',
        '"","Read group","Sample","dose"\n"1","é, 1","007",1.50\n"2","","NA",\n',
        '"Read group" "Sample" "dose"\n"1" "é, 1" "007" 1.50\n"2" "" "NA" ""\n',
        "[Header],,\nName,Run 5,\n[Reads]\n151\n[Data],,\n" + COMMAS,
        f"[Header]\n[BCLConvert_Data]\n{COMMAS}\n[Cloud_Data]\nSample_ID\nother",
    ],
)
def test_every_way_of_saving_reads_the_same(read, data):
    assert read(data) == ROWS


@pytest.mark.parametrize(
    "data",
    [
        "Sample ID\nA\nB",
        "sample   fq\nA  x.fq\nB  y.fq\n",
        "# sample fq\nA x.fq\nB y.fq\n",
        "#SampleID\tfq\nA\tx\n# C\tz\nB\ty",
        "# sample, kind\npatient,kind\nA,x\nB,y",
        "#SampleID\nA\nB",
        "# sample,fq\nA,x\nB,y",
        "#,sample\n1,A\n2,B",
        'tube,sample\n"# 1",A\n"# 2, lost",\n"# 3",B',
        "patient,kind\nA,sample\nB,control",
        ",dose\nA,1\nB,2",
        'sample,note\nA,"two\nlines"\nB,5" disk',
        "sample\tnote\nA\ta, name, b\nB",
    ],
)
def test_no_sample_is_lost_or_invented(read, data):
    assert list(read(data)) == ["A", "B"]


def test_a_remark_is_the_header_if_the_rows_or_the_key_show_it(read):
    assert list(read("# samples\nSRR9\nERR10")) == ["SRR9", "ERR10"]
    assert list(read("# samples\nliver\nheart", key="samples")) == ["liver", "heart"]
    assert list(read("# samples\ntissue\nliver", key="tissue")) == ["liver"]


def test_a_code_page_is_named_and_never_guessed(read):
    data = "sample\nŁódź\n".encode("cp1250")
    with pytest.raises(JobyardError, match=r'(?s)s.csv:2: this is not UTF-8.*"cp1250"'):
        read(data)
    assert list(read(data, encoding="cp1250")) == ["Łódź"]
    with pytest.raises(JobyardError, match="'excel' is not an encoding"):
        read(data, encoding="excel")


def test_rows_serve_rules(read):
    samples = pickle.loads(pickle.dumps(read(COMMAS)))
    assert expand("{s}.bam", s=samples) == ["007.bam", "NA.bam"]
    assert samples["007"].read_group == samples["007"]["READ GROUP"] == "é, 1"
    assert list(read("a,b\n1,x\n1,y", key=("A", "b"))) == [("1", "x"), ("1", "y")]
    with pytest.raises(JobyardError, match="Did you mean 'dose'"):
        print(samples["NA"].does)
    with pytest.raises(JobyardError, match="no sample 7"):
        samples[7]


@pytest.mark.parametrize(
    "data, message",
    [
        ("\n,,\n", "s.csv: the sheet is empty"),
        ("id,x\na,1\n\na,2", r"s.csv:4: 'a' is already at .*s.csv:2"),
        ("id,x\n,1", "s.csv:2: this row has nothing under 'id'"),
        ("id,x\na,1,5", "s.csv:2: '5' is in a column with no name"),
        ('id,x\na,"1\nb,2', "s.csv:2: a quote is left open"),
        ("id,x,X\n", "s.csv:1: two columns are named 'X'"),
        ("SRR001\nSRR002", "s.csv:1: 'SRR001' could be a header or the first sample"),
        ("liver,x.fq\nheart,y.fq", "s.csv:1: 'liver' could be a header"),
        ("S1,sample\nS2,control", "s.csv:1: 'S1' could be a header"),
        ("# samples\ntissue\nliver", "s.csv:1: .* or a remark above a header at line 2"),
        ("#samples\ntissue\nS1\nS2", "s.csv:1: .* or a remark above"),
        ("# sample list\ntissue\nliver", "s.csv:1: .* or a remark above"),
        ("# sample, treated\ntissue,n\nA,1\nB,2", "s.csv:1: .* or a remark above"),
        ("# sample,fq\ntissue,path\nA,x", "s.csv:1: .* or a remark above"),
        ("A,x\nsample,fq\nB,y", "s.csv:1: this could be a title or a row"),
        ("sample,fq\nA,x\n#B,y", "s.csv:3: '#B' could be a value or a row that is commented"),
        ('sample,c\nA,x\nB,"\nC,"\nD,y', "s.csv:3: .* ditto mark"),
        ('sample,c,d\nA,x,y\nB,","', "s.csv:3: .* ditto mark"),
        ('sample,c\nA,"big\nB,small"', "s.csv:2: a quote here swallows"),
        ("sample,fq\nA,x\nSample ID,path\nB,y", "s.csv:3: this looks like a header"),
        ("sample fq lane\nA 1", "s.csv:2: this row has fewer cells"),
        (",dose\n101,1\n102,2", "s.csv:1: the first column has no name"),
        ("sample,n\nA,1\nTotal,1", "s.csv:3: 'Total' could be a sample or a note"),
        ("sample,n\nA,1\nTotal,1\nMedian,1", "s.csv:3: 'Total' could be a sample or a note"),
        ("sample;fq\nA;a\nsample,fq\nB,b", "s.csv:3: this row does not separate its cells as"),
        ("sample\tfq\nA\ta\nB    b\nC\tc", "s.csv:3: this row does not separate its cells as"),
        ("sample,n\nA,1\n\nExported on Monday", "s.csv:4: .* a note below"),
        ("sample,fq\nA,a.fq\n,\nNotes:,", "s.csv:4: 'Notes:' could be a sample or a note"),
        ("sample,fq\nA,a.fq\n,\nPrepared by Tom,2024-03-01", "s.csv:4: .* a note below"),
        ("sample\nA\nB\n\nExported on 2024-01-01", "s.csv:5: .* a note below"),
        ("T1,a.fq,treatment\nC1,b.fq,control", "s.csv:1: 'T1' could be a header"),
        ("P01,patient\nC01,control", "s.csv:1: 'P01' could be a header"),
        ("liver,donor,x_1.fq\nheart,patient,y_1.fq", "s.csv:1: 'liver' could be a header"),
        ('sample,note,fq\nA,"big,a.fq\nB,x\nC,"ok",c.fq', "s.csv:2: a quote here swallows"),
        ("[Header]\nName,x", "0 sections of data"),
        ('sample,a,b\n"A\nB",x', "s.csv:2: this name has a line break"),
        (b"PK\3\4\0\0", "this is not text"),
    ],
)
def test_a_sheet_that_could_be_misread_is_refused(read, data, message):
    with pytest.raises(JobyardError, match=message):
        read(data)


@pytest.mark.parametrize(
    "data, names",
    [
        ("Sample names\nliver rep1\nbrain rep1", ["liver rep1", "brain rep1"]),
        ("tissue,file.name,2020\nliver,a.fq,5", ["liver"]),
        ("patient,t0\nP1,s1\n\nP2,s2", ["P1", "P2"]),
        ('sample,note\nA,"two\nlines"\nB b,x', ["A", "B b"]),
    ],
)
def test_a_sheet_that_only_resembles_those_is_read(read, data, names):
    assert list(read(data)) == names
