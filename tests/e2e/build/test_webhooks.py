import json

from sandbox.fakes.httpd import Answer, serve


def test_webhooks_hear_of_changes_only(lab):
    lab.app["checks"] = {"works": {"run": "true"}}
    posts = []

    def webhook(request):
        posts.append((request.path, json.loads(request.body)))
        return Answer(404 if request.path == "/refuse" else 200)

    with serve(webhook) as host:
        url = f"http://{host}"

        def night(check, code):
            lab.app["checks"]["works"]["run"] = check
            posts.clear()
            return lab.run("build", "--date", lab.next_date(), code=code, env={"HOOK": f"{url}/slack"})

        lab.config["notify"] = [{"url": f"{url}/json"}, {"url-env": "HOOK", "format": "slack"}]
        night("true", 0)
        assert posts == []
        night("false", 1)
        (event,) = dict(posts)["/json"]["events"]
        assert (event["cell"], event["event"], event["images"][0]["status"]) == ("v-1", "failing", "rejected")
        assert "v-1 is failing: app rejected" in dict(posts)["/slack"]["text"]
        night("false", 1)
        assert posts == []

        hooks, lab.config["notify"] = lab.config["notify"], [{"url": f"{url}/refuse"}]
        refused = night("true", 0).stderr
        assert "could not notify" in refused and "/refuse" not in refused
        lab.config["notify"] = hooks
        night("true", 0)
        assert dict(posts)["/json"]["events"] == [{"cell": "v-1", "event": "recovered", "images": []}]
        assert "v-1 has recovered" in dict(posts)["/slack"]["text"]
