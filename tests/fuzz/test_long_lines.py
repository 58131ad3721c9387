"""A careless regular expression takes minutes over each of these."""

from pathlib import Path

import pytest
from support.fuzzing import answered_or_refused

from jobyard import read_samples
from jobyard.config.settings import read_settings
from jobyard.formats.batch.header import BatchScript
from jobyard.formats.load import load
from jobyard.model.buffer import parse_amount
from jobyard.model.records import Source

READERS = {
    "size": lambda name: parse_amount(Path(name).read_text()),
    "sheet.csv": read_samples,
    "jobyard.toml": lambda _: read_settings(),
    "job.sh": lambda name: BatchScript(name).request(),
    "list": lambda name: load(Source(name)),
}


@pytest.mark.parametrize(
    "name, text, repeated",
    [
        ("size", "1@x", " "),
        ("sheet.csv", "@x\nid,b", "\t"),
        ("jobyard.toml", "@\n", " "),
        ("job.sh", "#SBATCH --gpus=@:x", "1"),
        ("job.sh", "#OAR -l @", "{"),
        *(("list", "a@x\nb", run) for run in (" ", "'", '"', "=a ", "||{", "(", ";")),
        *(("list", "#PBS -l @!\nb", run) for run in (" ", "mem=1,", "mem=1:", "-V ")),
        *(("list", "@x", run) for run in ("\n", "#\n", "import a;", "job ", "<<")),
    ],
)
def test_a_long_run_of_one_character_is_read_or_refused_in_time(name, text, repeated):
    Path(name).write_text(text.replace("@", repeated * (200_000 // len(repeated))))
    with answered_or_refused(placed=False):
        READERS[name](name)
