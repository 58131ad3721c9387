"""A dashboard to talk to, and a large run that costs no processes."""

import contextlib
import http.client
import json
import re
from urllib.parse import urlencode

from support.project import until

from jobyard.model import layout
from jobyard.model.order import Executable, Order
from jobyard.model.outcome import Cause, Outcome
from jobyard.model.records import Attempt, JobRecord, Run, Source, State
from jobyard.model.resources import Resources
from jobyard.store import database
from jobyard.store.store import Store


class Dashboard:
    def __init__(self, project, *arguments):
        self.server = project.start(*arguments, command="web")
        address = r"http://127\.0\.0\.1:(\d+)/\?token=(\S+)"
        found = until(lambda: re.search(address, self.server.text))
        self.url, self.port, self.token = found[0], int(found[1]), found[2]
        self.bearer = {"Authorization": f"Bearer {self.token}"}

    def request(self, path, headers, body=None):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request("POST" if body else "GET", path, body, headers)
            reply = connection.getresponse()
            return reply.status, reply.read().decode(), reply.headers

    def get(self, path, **query):
        return json.loads(self.request(f"{path}?{urlencode(query)}", self.bearer)[1])

    def steer(self, action, *jobs, **more):
        body = json.dumps({"action": action, "jobs": jobs, **more})
        return self.request("/steer", self.bearer, body)[:2]


def words_of(html):
    return " ".join(re.sub("<.*?>", " ", html).split())


def store_large_run(project, size, nodes):
    """`size` jobs, four at a time on a node, and one that needs them all. The last node is bad."""
    (project / layout.DATABASE).parent.mkdir()
    with contextlib.closing(database.connect(str(project / layout.DATABASE))) as connection:
        store = Store(connection)
        for row in range(1, size + 1):
            name, node = f"fit[sample={row},model=quadratic]", f"node{row % nodes}"
            bad = row % nodes == nodes - 1 and row % 7 == 0
            state, cause = (State.FAILED, Cause.NODE_LOST) if bad else (State.DONE, Cause.SUCCESS)
            began, wall = 1.7e9 + row // (4 * nodes) * 60, 30.0 + row % 29 + 900 * (row == 1234)
            order = Order(row, name, "fit", 1, Executable(f"./fit {row}"), Resources())
            outcome = Outcome(cause, wall=wall)
            store.save_attempt(Attempt(order, "a/0", 1, began, node, 0, outcome, state))
            store.save_job(JobRecord(row, name, "fit", state, attempts=1, node=node, cause=cause))
        store.save_job(JobRecord(size + 1, "all", "all", parents=tuple(range(1, size + 1))))
        store.begin_run(Run(1, 1.7e9, Source(), ended=began + 60, exit_status=1))
        store.commit()
