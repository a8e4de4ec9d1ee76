from pathlib import Path


def test_a_benchmarks_rounds_share_one_copy_of_its_kernel_cache(lab):
    # A copy would have other inodes on another device, or at least another time of change.
    note = """cd /cache/kernels; [ -e k ] || { touch k; sleep 1; }; stat -c "kernel %d %i %Z" k"""
    report = """echo '[{"name": "a", "unit": "s", "value": 1}]' > $NIGHTLY_OUT/benchmark.json"""
    lab.app["benchmarks"] = {"speed": {"run": f"{note}; {report}", "caches": "kernels", "rounds": 2}}
    volumes_before = lab.box.docker("volume", "ls", "--quiet")
    assert lab.night()["images"][0]["benchmarks"][0]["rounds"] == 1
    lab.up.commit({"new": "key"})
    (benchmark,) = lab.night()["images"][0]["benchmarks"]
    seen = [line for line in Path(benchmark["log"]).read_text().splitlines() if line.startswith("kernel ")]
    assert (len(seen), len(set(seen))) == (4, 1)
    assert lab.box.docker("volume", "ls", "--quiet") == volumes_before


def test_a_benchmark_alternates_with_the_last_good_image(lab):
    lab.up.commit({"build.sh": "echo 100 > /cost"})
    result = '[{\\"name\\": \\"step\\", \\"unit\\": \\"ms\\", \\"value\\": $(cat /cost)}]'
    speed = {"run": f'cat /cost; echo "{result}" > $NIGHTLY_OUT/benchmark.json', "rounds": 2, "required": True}
    lab.app["benchmarks"] = {"speed": speed}
    (first,) = lab.night()["images"]
    assert (first["benchmarks"][0]["baseline"], first["benchmarks"][0]["metrics"][0]["value"]) == (None, 100)

    lab.up.commit({"build.sh": "echo 130 > /cost"})
    (slow,) = lab.night(code=1)["images"]
    (benchmark,) = slow["benchmarks"]
    assert (slow["status"], benchmark["status"], benchmark["reason"]) == ("rejected", "regressed", "step 30% worse")
    costs = [line for line in Path(benchmark["log"]).read_text().splitlines() if line.isdigit()]
    assert costs == ["100", "130"] * 6
    assert lab.digest("app", "v-1") == first["digest"]

    lab.up.commit({"build.sh": "echo 125 > /cost"})
    (metric,) = lab.night("--against", slow["reference"])["images"][0]["benchmarks"][0]["metrics"]
    assert (metric["baseline"], metric["value"], metric["regressed"]) == (130, 125, False)


def test_a_regressed_image_is_no_baseline_until_it_is_accepted(lab):
    lab.write("app/Dockerfile", "FROM base\nCOPY --from=up version.txt /\n")
    result = '[{\\"name\\": \\"step\\", \\"unit\\": \\"ms\\", \\"value\\": $(cat /version.txt)}]'
    lab.app["benchmarks"] = {"speed": {"run": f'echo "{result}" > $NIGHTLY_OUT/benchmark.json', "rounds": 2}}

    def night(cost, *options):
        lab.up.commit({"version.txt": cost})
        (benchmark,) = lab.night(*options)["images"][0]["benchmarks"]
        lab.run("prune", "--keep-last", 1, "--yes")
        return benchmark["status"], benchmark["metrics"][0]["baseline"]

    assert [night(cost) for cost in ("100", "140", "141")] == [("passed", None), *[("regressed", 100)] * 2]
    assert (night("142", "--rebaseline"), night("143")) == (("passed", None), ("passed", 142))
