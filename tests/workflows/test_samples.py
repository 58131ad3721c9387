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
        COMMAS.replace("\n", "\r").encode("cp1252"),
        TABS.encode("utf-16"),
        ";;;;\n;Read group;Sample;dose;\n;é, 1;007;1.50;\n;;;;\n;;NA;;",
        "sep=|\r\nRead group|Sample|dose\r\né, 1|007|1.50\r\n|NA|\r\n",
        '# a remark; b\n\nRead group , Sample ,dose\n "é, 1" , ="007"\xa0,1.50\n\n,NA\n# end',
        "Study 12;;\n\nRead group;Sample;dose\né, 1;007;1.50\n;NA;\n",
        "Study 12, spring\nRead group;Sample;dose\né, 1;007;1.50\n;NA;\n",
    ],
)
def test_every_way_of_saving_reads_the_same(read, data):
    assert read(data) == ROWS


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
        (b"PK\3\4\0\0", "this is not text"),
    ],
)
def test_a_sheet_that_could_be_misread_is_refused(read, data, message):
    with pytest.raises(JobyardError, match=message):
        read(data)
