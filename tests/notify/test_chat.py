from support.notices import Outbox, event, failure
from support.servers import HookServer


def test_a_webhook_gets_the_event_and_its_id(hook):
    failed, ended = failure(), event("run_succeeded", counts={"done": 2})
    for each in failed, ended:
        assert Outbox(urls=hook.url).finish(each) == []
    assert [(post["title"], post["type"]) for post in hook.posts] == [
        ("[genome] align[n=1] failed (exit code 3)", "failure"),
        ("[genome] run 1 succeeded: 2 done", "success"),
    ]
    assert failed.id in hook.posts[0]["message"]
    assert ended.id in hook.posts[1]["message"]


def test_a_digest_fits_the_service_and_keeps_its_ids(hook, monkeypatch):
    monkeypatch.setattr("apprise.plugins.custom_json.NotifyJSON.body_maxlen", 160)
    events = [failure() for _ in range(100)]
    assert Outbox(urls=hook.url).finish(*events) == []
    [post] = hook.posts
    assert len(post["message"]) <= 160
    assert f"100 events, from {events[0].id} to {events[-1].id}" in post["message"]


def test_each_url_is_its_own_channel(hook):
    with HookServer() as broken:
        broken.refusals = 100
        outbox = Outbox(urls=[f"{broken.url}/s3cret", hook.url])
        [left] = outbox.finish(failure())
    assert left.channel == outbox.notifier.route(failure())[0]
    assert len(hook.posts) == 1
    problems = " ".join(outbox.notifier.problems())
    assert left.channel in problems
    assert "s3cret" not in problems


def test_a_renewed_secret_inherits_the_backlog(hook, monkeypatch):
    url = hook.url + "/${HOOK_TOKEN}"
    monkeypatch.setenv("HOOK_TOKEN", "expired")
    left = Outbox(urls=url).commit(failure())
    monkeypatch.setenv("HOOK_TOKEN", "renewed")
    later = Outbox(urls=url)
    later.post(left)
    assert later.finish() == []
    assert [post["path"] for post in hook.posts] == ["/hook/renewed"]
