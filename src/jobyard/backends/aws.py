"""What the two AWS back ends have in common: boto3's clients, and what their errors mean."""

from __future__ import annotations

import random
import re
import time
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, Final

from msgspec import Struct

from jobyard.backends.base import Backend, Busy, OptionsT, Refused, Submission, Unavailable
from jobyard.model.errors import JobyardError
from jobyard.model.resources import Resources
from jobyard.model.tables import Size
from jobyard.model.units import MIB
from jobyard.system.urls import GIVE_CREDENTIALS, NO_CREDENTIALS

Object = dict[str, Any]

_PAUSES: Final = (0.2, 0.5, 1.0, 2.0)  # seconds, before a throttled call is repeated
_THROTTLED: Final = (
    *("TooManyRequestsException", "ThrottlingException", "Throttling", "RequestLimitExceeded"),
    *("SlowDown", "ExecutionLimitExceeded"),
)
_EXPIRED: Final = ("ExpiredToken", "ExpiredTokenException", "RequestExpired")


class AwsOptions(Struct, frozen=True, kw_only=True):
    region: str = ""
    image: str = ""
    precommand: str | tuple[str, ...] = ()
    default_memory: Size = Size(2048 * MIB)


class Throttled(Unavailable):
    """AWS did nothing, and may do it later."""


class AwsError(Unavailable):
    """AWS did nothing, and says why."""

    def __init__(self, words: str, code: str) -> None:
        super().__init__(words)
        self.code = code


class Aws:
    def __init__(self, region: str) -> None:
        self._region = region
        self._clients: dict[str, Any] = {}

    def call(self, service: str, operation: str, **request: object) -> Object:
        """Call an operation. Only a throttled call is repeated: any other may have had effect."""
        for pause in _PAUSES:
            try:
                return self._call_once(service, operation, request)
            except Throttled:
                time.sleep(pause * random.uniform(0.5, 1.5))
        return self._call_once(service, operation, request)

    def items(self, service: str, operation: str, key: str, **request: object) -> Iterator[Object]:
        """Yield the items under `key` from every page of a listing."""
        token = "NextToken" if service == "ec2" else "nextToken"
        while True:
            page = self.call(service, operation, **request)
            yield from page.get(key, ())
            if not page.get(token):
                return
            request[token] = page[token]

    @property
    def region(self) -> str:
        return str(self._session.region_name)

    def close(self) -> None:
        while self._clients:
            self._clients.popitem()[1].close()

    @cached_property
    def _session(self) -> Any:
        try:
            import boto3
        except ImportError:
            remedy = "Install it with: pip install 'jobyard[boto3]'"
            raise JobyardError("boto3 is not installed", remedy) from None
        return boto3.Session(region_name=self._region or None)

    def _call_once(self, service: str, operation: str, request: Object) -> Object:
        try:
            if service not in self._clients:
                session = self._session
                from botocore.config import Config

                config = Config(retries={"total_max_attempts": 1}, connect_timeout=10)
                self._clients[service] = session.client(service, config=config)
            answer: Object = getattr(self._clients[service], operation)(**request)
        except JobyardError:
            raise
        except Exception as error:  # botocore's have no common base
            raise _translated(error, service) from None
        return answer


class AwsBackend(Backend[OptionsT]):
    needs_storage = True
    limits_time = False
    poll_interval = 15.0
    for_whole_site: tuple[str, ...] = ()  # options that a ticket does not carry

    @cached_property
    def aws(self) -> Aws:
        assert isinstance(self.options, AwsOptions)
        return Aws(self.options.region)

    def check(self) -> None:
        self.check_request(Resources(), self.options)
        try:
            self.check_account()
        except AwsError as error:
            remedy = "Check the credentials, their rights, and the site's options."
            raise JobyardError(str(error), remedy) from None

    def check_account(self) -> None:
        raise NotImplementedError

    def check_request(self, resources: Resources, options: OptionsT) -> None:
        super().check_request(resources, options)
        for key in "region", *self.for_whole_site:
            if getattr(options, key) != getattr(self.options, key):
                raise JobyardError(f"{key} cannot differ by rule", "Give it a site of its own.")

    def submit(self, submission: Submission[OptionsT]) -> list[str]:
        try:
            return self.launch(submission)
        except Throttled as error:
            raise Busy(str(error)) from None
        except AwsError as error:
            raise (Busy if error.code in _EXPIRED else Refused)(str(error)) from None

    def launch(self, submission: Submission[OptionsT]) -> list[str]:
        raise NotImplementedError

    def close(self) -> None:
        self.aws.close()


def container_script(submission: Submission[Any], *first: str) -> str:
    """Write a container's script. The precommand runs in its shell, so that its exports last."""
    given: str | Sequence[str] = submission.options.precommand
    lines = [given] if isinstance(given, str) else given
    failed = "trap 'echo \"the precommand exited with status $?\" >&2' EXIT; set -e"
    before = (failed, *lines, "trap - EXIT; set +e") if any(lines) else ()
    return "\n".join([*first, *before, submission.script])


def with_hint(printed: str) -> str:
    """Add the likely cause to the last words of a container, unless they are our script's."""
    if re.search(r"jobyard(:|\[s3\])|the precommand exited", printed):
        return printed
    return f"{printed} (if the image has an ENTRYPOINT, that must run its arguments)"


def memory_of(submission: Submission[Any]) -> int:
    return submission.resources.memory or int(submission.options.default_memory)


def _translated(error: Exception, service: str) -> Exception:
    kind, words = type(error).__name__, " ".join(str(error).split()).rstrip(".")
    if kind in NO_CREDENTIALS:
        return JobyardError(f"there are no AWS credentials: {words}", GIVE_CREDENTIALS)
    if kind in ("NoRegionError", "InvalidRegionError"):
        return JobyardError("there is no valid AWS region", "Set `region`, or AWS_DEFAULT_REGION.")
    if kind == "ParamValidationError":
        return AwsError(words, kind)
    if not isinstance(response := getattr(error, "response", None), dict):
        return Unavailable(f"AWS {service}: {words}")
    code = response.get("Error", {}).get("Code", "")
    status = response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500)
    words = f"AWS {service} says {code}: {response.get('Error', {}).get('Message') or words}"
    if status == 429 or code in _THROTTLED:
        return Throttled(words)
    return AwsError(words, code) if status < 500 and status != 408 else Unavailable(words)
