from nightly.report import console


def test_a_table_stays_within_the_terminal_and_cuts_no_value(monkeypatch, capsys):
    monkeypatch.setattr(console, "is_terminal", lambda stream: True)
    monkeypatch.setenv("COLUMNS", "30")
    monkeypatch.setenv("NO_COLOR", "1")
    console.table(("CELL", "STATUS", "TAG"), [("a-long-cell", "built", "app:a-long-cell-1"), ("b", "failed", "")])
    lines = ["CELL         STATUS", "a-long-cell  built", "    tag: app:a-long-cell-1", "b            failed"]
    assert capsys.readouterr().out.splitlines() == lines


def test_one_long_value_does_not_pad_every_row(capsys):
    console.table(("NAME", "WHY"), [("a" * 100_000, "long"), *[("b", "short")] * 100])
    out = capsys.readouterr().out
    assert "a" * 100_000 + "  long" in out and len(out) < 140_000
