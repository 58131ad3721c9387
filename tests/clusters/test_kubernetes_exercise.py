from support.pods import NODE, configure, new_namespace
from support.sweeps import statuses, sweep


def test_the_built_in_tests_need_only_busybox(project):
    site = configure(project, new_namespace(), volumes=[str(project.path)])[:2]
    found = statuses(sweep(project, *site, "--require", "tar"))
    assert len(found) == 7 and {resource for resource, _ in found} == {NODE}
