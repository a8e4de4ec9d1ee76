from nightly.support.errors import unknown


def test_a_wrong_name_gets_the_nearest_or_a_list():
    assert unknown("key", "TAGZ", ["tags", "args"]) == "unknown key 'TAGZ'; did you mean 'tags'?"
    assert unknown("key", "x", ["tags", "args"]) == "unknown key 'x'; choose from args, tags"
    assert unknown("key", "x", []) == "unknown key 'x'; none is defined"
