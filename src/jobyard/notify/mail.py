"""Mail over SMTP."""

from __future__ import annotations

import os
import re
import smtplib
import socket
import ssl
from collections.abc import Sequence
from contextlib import closing, suppress
from email import policy
from email.message import EmailMessage
from email.utils import formatdate

from jobyard.model.errors import JobyardError
from jobyard.model.event import Event
from jobyard.notify.channel import DeliveryError
from jobyard.notify.message import compose
from jobyard.notify.recipient import Recipient
from jobyard.notify.settings import PASSWORD_VARIABLE, NotifySettings

_ADDRESS = re.compile(r"[\w!#$%&'*+/=^`{|}~-]+(\.[\w!#$%&'*+/=^`{|}~-]+)*@[\w-]+(\.[\w-]+)*", re.A)
_HOST = re.compile(r"[\w.-]+|[0-9a-fA-F]*:[0-9a-fA-F]*:[0-9a-fA-F:.]*")
_THIS_MACHINE = ("localhost", "127.0.0.1", "::1")
_TIMEOUT = 60


class Mail(Recipient):
    """Sends to one address, so that a mailbox that refuses costs others no delay or duplicate."""

    def __init__(self, address: str, settings: NotifySettings, title: str) -> None:
        super().__init__(f"mail:{address}", settings, title)
        self._address = _checked_address("mail", address)
        self._sender = _sender(settings)
        self._server = _Server(settings)

    def send(self, events: Sequence[Event]) -> None:
        message = compose(self.title, events)
        mail = EmailMessage(policy.SMTP.clone(cte_type="7bit"))
        mail["From"] = f"Jobyard <{self._sender}>"
        mail["To"] = self._address
        # The email package would decode =?...?=, and that can spell a line break.
        mail["Subject"] = message.subject.replace("=?", "= ?")
        mail["Date"] = formatdate(localtime=True)
        mail["Message-ID"] = f"<{message.id}@jobyard.invalid>"
        mail["Auto-Submitted"] = "auto-generated"  # no out-of-office replies
        mail.set_content(message.body)
        self._server.submit(self._sender, self._address, mail.as_bytes())


class _Server:
    def __init__(self, settings: NotifySettings) -> None:
        self._host, self._user = settings.smtp_host, settings.smtp_user
        self._starttls = settings.smtp_starttls
        if self._starttls is None:
            self._starttls = bool(self._user) or self._host not in _THIS_MACHINE
        usual_port = 587 if self._starttls else 25
        self._port = usual_port if settings.smtp_port is None else settings.smtp_port
        self._password = os.environ.get(PASSWORD_VARIABLE, "")
        self._check_place()
        if self._user:
            self._check_login()

    def submit(self, sender: str, address: str, mail: bytes) -> None:
        try:
            smtp = smtplib.SMTP(self._host, self._port, socket.gethostname(), _TIMEOUT)
            with closing(smtp):
                if self._starttls:
                    smtp.starttls(context=ssl.create_default_context())
                if self._user:
                    smtp.login(self._user, self._password)
                smtp.sendmail(sender, [address], mail)
                with suppress(OSError):  # the mail is taken, however the farewell goes
                    smtp.quit()
        except OSError as error:
            raise DeliveryError(f"{self._host}:{self._port}: {_explain(error)}") from None

    def _check_place(self) -> None:
        if not _HOST.fullmatch(self._host):
            raise JobyardError(
                "smtp_host is not a host name", "Write it like smtp.example.org, with no port."
            )
        if not 0 < self._port < 65536:
            raise JobyardError(f"smtp_port cannot be {self._port}", "It is usually 587 or 25.")
        if self._port == 465:
            raise JobyardError("smtp_port 465 does not speak STARTTLS", "Use port 587.")

    def _check_login(self) -> None:
        if not self._starttls:
            raise JobyardError(
                "smtp_user with smtp_starttls = false would send the password in clear",
                "Remove one of the two.",
            )
        if not self._password:
            raise JobyardError(
                "smtp_user needs a password", f"Set {PASSWORD_VARIABLE} in the environment."
            )
        if not (self._user + self._password).isascii():
            raise JobyardError(
                f"smtp_user and {PASSWORD_VARIABLE} must be ASCII", "Use an app password."
            )


def _sender(settings: NotifySettings) -> str:
    if settings.smtp_sender:
        return _checked_address("smtp_sender", settings.smtp_sender)
    choices = (settings.smtp_user, f"jobyard@{socket.gethostname()}", "jobyard@localhost")
    return next(filter(_ADDRESS.fullmatch, choices))


def _checked_address(setting: str, address: str) -> str:
    if not _ADDRESS.fullmatch(address):
        raise JobyardError(
            f"{setting}: {address!r} is not a mail address", "Write it like name@example.org."
        )
    return address


def _explain(error: OSError) -> str:
    if isinstance(error, smtplib.SMTPAuthenticationError):  # the reply may quote the password
        return f"login refused ({error.smtp_code}); check smtp_user and {PASSWORD_VARIABLE}"
    if isinstance(error, smtplib.SMTPRecipientsRefused):
        [(code, reply)] = error.recipients.values()
        return f"{code} {reply.decode(errors='replace')}"
    if isinstance(error, smtplib.SMTPResponseException):
        return f"{error.smtp_code} {os.fsdecode(error.smtp_error)}"
    return error.strerror or str(error)
