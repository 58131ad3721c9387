"""The contract for moving a job's files, through a real S3 server."""

import os
import shutil

import pytest
import s3fs
from support.transfers import Route, TransferContract, without_scheduler

from jobyard.transfer.copying import Copy


class InBucket(Route):
    def publish(self, project, name):
        Copy([(str(project / name), self.prefix + name)]).run()

    def result(self, project, name):
        shutil.rmtree(mirror := project.path.with_name("mirror") / name, ignore_errors=True)
        s3 = s3fs.S3FileSystem(use_listings_cache=False)
        top = (self.prefix + name).removeprefix("s3://")
        for key in s3.find(top):
            (path := mirror / name / key[len(top) + 1 :]).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(s3.cat_file(key))
        return mirror / name


class TestBucket(TransferContract):
    @pytest.fixture(params=["URL", "storage"])
    def route(self, request):
        prefix = f"s3://{os.environ['TESTBED_S3_BUCKET']}/{os.urandom(4).hex()}/"
        if request.param == "URL":
            names = [name for name in Route.odd_names if "\\" not in name]  # SeaweedFS alters those
            return InBucket(prefix=prefix, odd_names=names, holds_only_files=True)
        return Route(without_scheduler(storage=prefix))
