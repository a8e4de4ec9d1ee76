import threading
import time

from nightly.check.slots import Slots
from nightly.support.stop import in_parallel


def occupy(requests):
    """Runs all at once, and gives every set of holders that there was."""
    lanes, holding, seen, lock = Slots(), {}, [], threading.Lock()

    def hold(numbered):
        lane, slots, gpus, alone = numbered[1]
        with lanes.hold(lane, slots, gpus, len(gpus[:1]), alone=alone) as chosen:
            with lock:
                holding[numbered[0]] = (numbered[1], next(iter(chosen), None))
                seen.append(list(holding.values()))
            time.sleep(0.1)
            with lock:
                del holding[numbered[0]]

    in_parallel(hold, enumerate(requests), width=len(requests))
    return seen


def test_a_gpu_serves_one_check_even_across_lanes_while_cpu_work_goes_on():
    seen = occupy([("a", 4, ["0", "1"], False), ("b", None, ["1"], False), ("cpu", 1, [], False)] * 3)
    for holders in seen:
        gpus = [gpu for _, gpu in holders if gpu]
        assert len(gpus) == len(set(gpus))
    assert any({gpu for _, gpu in holders} == {"0", "1", None} for holders in seen)


def test_a_benchmark_has_its_lane_to_itself():
    check, benchmark = ("a", 3, [], False), ("a", 3, [], True)
    seen = occupy([check, check, benchmark, check, check])
    assert [holders for holders in seen if (benchmark, None) in holders] == [[(benchmark, None)]]
    assert max(map(len, seen)) > 1
