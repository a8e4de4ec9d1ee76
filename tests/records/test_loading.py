import tracemalloc
from collections import Counter

from tests.helpers.nights import night

MIRROR = "mirror.invalid/ml"


def test_one_cells_job_costs_the_same_after_few_nights_and_after_many(project):
    project.config |= {"mirrors": [MIRROR], "build": {"refresh": "never"}}
    del project.config["images"]["child"]
    costs = {}
    for day in range(1, 31):
        night(project, day, cell="v-2")
        requests = Counter()
        tracemalloc.start() if day in (6, 30) else None
        night(project, day, cell="v-1", store=project.registry.store(lambda *made, to=requests: to.update(made[:1])))
        costs[day] = requests["GET"] + requests["HEAD"], tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert costs[30][0] <= costs[6][0] + 2 and costs[30][1] < costs[6][1] * 1.5


def test_a_long_list_of_tags_costs_a_job_a_few_bytes_for_each(project):
    project.config |= {"mirrors": [MIRROR], "build": {"refresh": "never"}}
    digest, peaks = night(project, 1)["v-1/app"].digest, []
    for day, count in ((2, 2000), (3, 12_000)):
        for number in range(count):
            project.registry.documents["nightly-records"][f"pass-{number:032x}-{number:032x}"] = b""
            for registry in (project.registry, project.registry.other(MIRROR)):
                registry.tags["app"][f"w-{number}-25010105"] = digest
        tracemalloc.start()
        night(project, day, cell="v-1")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < 10_000 * 60  # a name alone would take twice that
