import pytest
from support.servers import HookServer, MailServer


@pytest.fixture(autouse=True)
def _private_place(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("JOBYARD_SMTP_PASSWORD", raising=False)


@pytest.fixture
def smtp():
    with MailServer() as server:
        yield server


@pytest.fixture
def hook():
    with HookServer() as server:
        yield server
