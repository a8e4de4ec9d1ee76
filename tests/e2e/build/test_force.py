from sandbox.fakes import httpd
from tests.helpers.lab import NO_ENGINE


def test_force_replaces_a_withdrawn_image_even_if_the_files_come_out_the_same(lab):
    lab.write("app/Dockerfile", "FROM base\nCOPY --from=up version.txt /\n")
    lab.night()
    lab.up.commit({"version.txt": "2.0\n"})
    lab.night()
    lab.run("rollback", "--cell", "v-1")
    (forced,) = lab.night("--force")["images"]
    assert forced["digest"] != lab.digest("app", "v-1")
    (resumed,) = lab.json("resume", "--cell", "v-1", env=NO_ENGINE)["images"]
    assert forced["digest"] == resumed["digest"] == lab.digest("app", "v-1")


def test_what_a_forced_build_downloaded_stays_on_a_kept_builder(lab):
    package = ["1.0"]
    with httpd.serve(lambda request: httpd.Answer(200, body=package[0].encode())) as mirror:
        lab.config["build"]["network"] = "host"
        fetch = f"RUN wget -q -O /package http://{mirror}/"
        lab.write("app/Dockerfile", f"FROM base\n{fetch}\nCOPY --from=up version.txt /\n")
        lab.night()
        package[0] = "1.1"
        lab.night("--force")
        package[0] = "1.2"
        lab.up.commit({"version.txt": "2.0\n"})
        assert lab.read(lab.night()["images"][0]["reference"], "/package") == "1.1"
