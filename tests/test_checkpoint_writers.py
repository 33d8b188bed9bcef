"""In a population, a donor writes into its heir's folder while the heir may be saving."""

import pytest

from sf_core.experiment.atomic import replacing
from sf_core.experiment.checkpoints import CheckpointStore

NAMES = ["checkpoint_000000001_8.pth", "bequest.tmp"]


@pytest.mark.parametrize(("slow", "quick"), [NAMES, NAMES[::-1]])
def test_a_save_and_a_bequest_may_overlap(tmp_path, slow, quick):
    with replacing(tmp_path / slow) as temporary:
        temporary.write_text("under way")
        CheckpointStore(tmp_path).write({}, tmp_path / quick)
    assert (tmp_path / slow).read_text() == "under way"
    assert (tmp_path / quick).is_file()
