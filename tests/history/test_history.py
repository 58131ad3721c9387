"""A random workflow lives through a random history, and stays true with no needless work."""

import pytest
from history.story import Story
from support.faults import seeds

RUNS = 12


def live(project, seed):
    story = Story(project, seed)
    try:
        story.live(RUNS)
    except AssertionError as failure:
        replay = f"JOBYARD_TEST_SEEDS={seed} pytest tests/history -k random_history"
        failure.add_note(f"{story.tell()}\nTo replay: {replay}")
        raise


@seeds(*range(16))
def test_a_random_history(project, seed):
    live(project, seed)


@pytest.mark.soak
@pytest.mark.parametrize("seed", range(16, 216))
def test_many_more(project, seed):
    live(project, seed)


@pytest.mark.parametrize(
    "flags, complaint", [(["--touch"], "from a clean build"), (["--force", "r0_ant"], "needlessly")]
)
def test_it_notices_too_little_work_and_too_much(project, flags, complaint):
    story = Story(project, 0)
    story.run()
    for rule in story.rules[1:]:
        story.edit([f"{rule.id} command"])
    story.flags = flags
    with pytest.raises(AssertionError, match=complaint):
        story.run()
