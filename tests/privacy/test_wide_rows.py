import pytest
import torch

from fedgen.privacy.people import People
from fedgen.privacy.randomness import SecretStream
from fedgen.privacy.records import Allowance, Members, Records

LABELS = torch.arange(12) % 2
RELEASES = {
    "sum": lambda records: records.sum(3, 1, 1),
    "moment": lambda records: records.second_moment(3, 1, 2),
    "mapped": lambda records: records.map(torch.sin).sum(3, 1),
    "centred": lambda records: records.labelled(LABELS).less(torch.eye(2, 4)).sum(3, 1),
    "split": lambda records: records.split(lambda rows: rows[:, 0] > 3, 2, 1)[1].sum(3, 1),
    "reaches": lambda records: records.reaches(3, 1).sum(3, 1),
}


@pytest.mark.parametrize("release", RELEASES.values(), ids=RELEASES)
def test_rows_that_are_too_wide_to_hold_are_computed_when_read_and_give_the_same_release(release):
    calls = []

    def widen(rows):
        calls.append(len(rows))
        return rows[:, None] / torch.arange(1, 5)

    def mapped(width):
        members = Members.of(People.of(torch.arange(12) // 3))
        records = Records(torch.arange(12), Allowance(1), SecretStream.guessable(0, "site"), members)
        return records.map(widen, width).map(lambda rows: rows + 1, width)

    pending = mapped(2**30)
    assert not calls
    assert torch.equal(release(pending), release(mapped(4)))
