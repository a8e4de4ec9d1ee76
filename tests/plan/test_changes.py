from nightly.plan.changes import differences, file_hashes
from nightly.plan.tree import Tree
from nightly.records.record import KeyParts


def test_changed_files_are_named_and_in_a_large_context_their_folders(tmp_path):
    def inputs(*names):
        for name in names:
            (tmp_path / name).parent.mkdir(exist_ok=True)
            with (tmp_path / name).open("a") as file:
                file.write("more")
        tree = Tree.scan(tmp_path, tmp_path / ".dockerignore", tmp_path / "state")
        return KeyParts(recipe={"context files": tree.hash}, files={"context files": file_hashes(tree)})

    first, second = inputs("a", "src/b"), inputs("src/b", "c")
    assert differences(first, second) == ["context files changed (c, src/b)"]
    assert differences(KeyParts(recipe=first.recipe), second) == ["context files changed"]
    assert differences(second, inputs(*"defghij")) == ["context files changed (d, e, f, g, h, and 2 more)"]
    large = inputs(*(f"src/{number}" for number in range(100)))
    assert len(large.files["context files"]) == 10
    assert differences(second, large) == ["context files changed"]
    assert differences(large, inputs("src/7")) == ["context files changed (src/)"]
