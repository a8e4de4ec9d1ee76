def test_report(morning):
    morning.run("report", "-o", "site/index.html")
    page = (morning.folder / "site/index.html").read_text()
    assert "op.cpp:3:1: error: &lt;img src=x&gt;" in page and "<img src=x>" not in page
    assert f"docker pull {morning.registry}/app:v-2-26010105" in page
