"""A careless regular expression takes minutes over each of these."""

from pathlib import Path

import pytest
from support.fuzzing import answered_or_refused

from jobyard import read_samples
from jobyard.formats.batch.header import Script
from jobyard.formats.settings import read_settings
from jobyard.model.buffer import parse_amount

READERS = {
    "size": lambda name: parse_amount(Path(name).read_text()),
    "sheet.csv": read_samples,
    "jobyard.toml": lambda _: read_settings(),
    "job.sh": lambda name: Script(name).request(),
}


@pytest.mark.parametrize(
    "name, text, repeated",
    [
        ("size", "1@x", " "),
        ("sheet.csv", "@x\nid,b", "\t"),
        ("jobyard.toml", "@\n", " "),
        ("job.sh", "#SBATCH --gpus=@:x", "1"),
        ("job.sh", "#OAR -l @", "{"),
    ],
)
def test_a_long_run_of_one_character_is_read_or_refused_in_time(name, text, repeated):
    Path(name).write_text(text.replace("@", repeated * 200_000))
    with answered_or_refused(placed=False):
        READERS[name](name)
