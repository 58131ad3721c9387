"""For tests on the Kubernetes testbed, whose only image is busybox."""

import json
import os
import subprocess
import sys
from pathlib import Path

import jobyard

IMAGE = os.environ.get("TESTBED_K8S_IMAGE")
NODE = os.environ.get("TESTBED_K8S_NODE")
PYTHON = ["/usr:ro"]  # and bash
JOBYARD = [*PYTHON, f"{sys.prefix}:ro", f"{Path(jobyard.__file__).parents[1]}:ro"]


def kubectl(*arguments, stdin=None):
    command = [os.environ["TESTBED_KUBECTL"], *arguments]
    done = subprocess.run(command, input=stdin, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def objects(kinds, namespace):
    return json.loads(kubectl("get", kinds, "-n", namespace, "-o", "json"))["items"]


def new_namespace():
    name = f"test-{os.urandom(4).hex()}"
    kubectl("create", "namespace", name)
    return name


def configure(project, namespace, rules=None, **options):
    """Define the site `pods`, and return the arguments of a run on it."""
    options = {"backend": "kubernetes", "namespace": namespace, "image": IMAGE, **options}
    tables = {"pods": options | {"overcommit": 20}}
    tables |= {f"pods.rules.{rule}": own for rule, own in (rules or {}).items()}
    project.write(
        "jobyard.toml",
        "".join(
            f"[sites.{name}]\n" + "".join(f"{key} = {_toml(v)}\n" for key, v in table.items())
            for name, table in tables.items()
        ),
    )
    return ["--on", "pods", "--pilots", "off"]


def _toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f'"{key}" = {_toml(v)}' for key, v in value.items()) + "}"
    return json.dumps(value)
