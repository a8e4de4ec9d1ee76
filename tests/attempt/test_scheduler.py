from nightly.attempt.scheduler import longest_paths
from tests.helpers.nights import night


def test_the_job_with_the_longest_chain_behind_it_has_the_highest_priority(project):
    night(project, 1)
    priorities = {order.build.name: order.priority for order in project.engine.built.values()}
    assert priorities == {"app": 2, "child": 1}


def test_a_short_build_with_a_long_chain_behind_it_goes_first():
    needs = {"triton": [], "torch": ["triton"], "extras": ["torch"], "docs": ["triton"], "alone": []}
    lengths = longest_paths(needs, {"triton": 1, "torch": 50, "extras": 5, "docs": 2, "alone": 30})
    assert lengths == {"triton": 56, "torch": 55, "extras": 5, "docs": 2, "alone": 30}
