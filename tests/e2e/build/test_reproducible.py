def test_check_reproducible_names_the_files_that_differ(lab):
    lab.up.commit({"build.sh": "echo same > /same"})
    (image,) = lab.night("--check-reproducible", code=1)["images"]
    assert (image["checks"][0]["status"], image["checks"][0]["excerpt"]) == ("failed", "/token")
