"""Rollbacks, promotions and the status of a project in memory."""

import copy

import pytest

from nightly.operate.promote import Choice, promote
from nightly.operate.rollback import roll_back
from nightly.report import status
from nightly.support.errors import UsageError


def rollback(project, cell="v-1", date=None, store=None):
    return roll_back(project.planner, store or project.registry.store(), [cell], date)


def refused(project, words, action, *arguments):
    before = copy.deepcopy((project.registry.tags, project.registry.documents))
    with pytest.raises(UsageError, match=words):
        action(project, *arguments)
    assert (project.registry.tags, project.registry.documents) == before


def grid(project):
    return status.grid(project.registry.store(), project.planner.project, (), 7, None)


def promoted(project, *choice, tag="${{ cell }}-stable"):
    return promote(project.planner.project, project.registry.store(), Choice(*choice), template=tag, to=None)
