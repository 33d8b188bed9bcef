import pathlib

import numpy as np
import pytest
import torch

from sf_core.errors import RunError, UsageError
from sf_core.files import replacing
from sf_core.storage.checkpoints import CheckpointStore


def checkpoint(step, **extra):
    return {"train_step": step, "env_steps": 100 * step, "model": {"w": torch.full((3,), step)}, **extra}


@pytest.fixture
def store(tmp_path):
    return CheckpointStore(tmp_path)


def names(store):
    return sorted(path.name for path in store.directory.iterdir())


def test_contents_decide_which_is_latest_and_a_users_file_is_never_pruned(store):
    torch.save(checkpoint(2), store.directory / "checkpoint_000000999_99900.pth")
    torch.save(checkpoint(5), store.directory / "checkpoint_000000000_0.pth")
    store.save_latest(checkpoint(3), keep=2)
    assert (store.find("latest").path.name, store.find("latest").env_steps) == ("checkpoint_000000000_0.pth", 500)
    for step in (6, 7, 8):
        store.save_latest(checkpoint(step), keep=2)
    assert [name[11:-4] for name in names(store)] == [
        "000000000_0",
        "000000007_700",
        "000000008_800",
        "000000999_99900",
    ]


def test_one_best_is_kept(store):
    store.save_best(checkpoint(1, best_performance=1.0), "reward")
    store.save_best(checkpoint(2, best_performance=2.5), "../odd name")
    store.save_latest(checkpoint(3, best_performance=2.5), keep=1)
    assert names(store) == ["best_000000002_200____odd_name_2.500.pth", "checkpoint_000000003_300.pth"]
    assert (store.find("best").train_step, store.find("latest").train_step) == (2, 3)


def test_a_best_that_was_saved_after_the_latest_at_the_same_step_is_not_forgotten(store):
    store.save_latest(checkpoint(2, best_performance=1.0), keep=1)
    store.save_best(checkpoint(2, best_performance=2.5), "reward")
    assert store.find("latest").best_performance == 2.5


def test_a_failed_save_leaves_the_earlier_files_alone(store, monkeypatch):
    store.save_latest(checkpoint(1), keep=1)

    def fill_the_disk(contents, file):
        file.write(b"half")
        assert store.find("latest").train_step == 1  # as a reader, or a kill, would find it
        raise OSError("No space left on device")

    monkeypatch.setattr(torch, "save", fill_the_disk)
    with pytest.raises(RunError, match="No space"):
        store.save_latest(checkpoint(2), keep=1)
    assert names(store) == ["checkpoint_000000001_100.pth"]


def test_a_damaged_file_is_skipped_and_kept_but_never_taken_for_a_fresh_start(store):
    good, damaged = (store.save_latest(checkpoint(step), keep=2) for step in (1, 2))
    damaged.write_bytes(damaged.read_bytes()[:200])
    assert store.find("latest").path == good
    good.unlink()
    with pytest.raises(UsageError, match="damaged"):
        store.find("latest")
    assert damaged.exists()


def test_loading_runs_no_code(store):
    class Toucher:
        def __reduce__(self):
            return pathlib.Path.touch, (store.directory / "touched",)

    torch.save(checkpoint(1, extra=Toucher()), store.directory / "checkpoint.pth")
    with pytest.raises(UsageError, match="other than tensors"):
        store.find("latest")
    assert names(store) == ["checkpoint.pth"]


def test_a_numpy_score_is_let_in(store):
    torch.save(checkpoint(1, best_performance=np.float64(2.5)), store.directory / "best.pth")
    assert store.find("best").best_performance == 2.5


def test_a_newer_format_is_refused(store):
    torch.save(checkpoint(1, format_version=99), store.directory / "checkpoint.pth")
    with pytest.raises(UsageError, match="Upgrade"):
        store.find("latest")


@pytest.mark.parametrize(
    ("slow", "quick"), [("latest.pth", "exported_weights.tmp"), ("exported_weights.tmp", "latest.pth")]
)
def test_a_save_and_an_export_of_weights_may_overlap(store, tmp_path, slow, quick):
    """In a population, a donor writes into its heir's folder while the heir may be saving."""
    with replacing(tmp_path / slow) as temporary:
        temporary.write_text("under way")
        store.write({}, tmp_path / quick)
    assert (tmp_path / slow).read_text() == "under way"
    assert (tmp_path / quick).is_file()
