"""Weights & Biases in its offline mode, read back from the files that it would upload."""

import json
import struct
from pathlib import Path

import pytest
from running import RECALL, RUN, run_program
from wandb.proto.wandb_internal_pb2 import Record

from sf_core.storage.summaries import read_curve

BLOCK_BYTES, HEADER = 32_768, struct.Struct("<IHB")  # LevelDB's log: a checksum, a length and the kind of piece
WHOLE, LAST = 1, 4


def records_in(folder):
    (path,) = Path(folder).glob("wandb/offline-run-*/*.wandb")
    data, at, pieces = path.read_bytes(), HEADER.size, b""
    while at + HEADER.size <= len(data):
        if (room := BLOCK_BYTES - at % BLOCK_BYTES) < HEADER.size:
            at += room
            continue
        _, length, kind = HEADER.unpack_from(data, at)
        at += HEADER.size + length
        pieces += data[at - length : at]
        if kind in (WHOLE, LAST):
            yield Record.FromString(pieces)
            pieces = b""


def train(**flags):
    status, output = run_program("sf_core", "train", **RECALL | {"serial_mode": True} | flags)
    assert status == 0, output


def test_it_gets_tensorboards_points_and_a_resume_carries_on_the_same_run(offline_wandb):
    names = {"wandb_user": "team", "wandb_project": "memory", "wandb_tags": "quick", "with_wandb": True}
    train(**names, wandb_dir="first", train_for_env_steps=2000, experiment_summaries_interval=0.02)
    Path("train_dir").rename("moved")
    train(**names, wandb_dir="second", train_for_env_steps=3000, experiment_summaries_interval=0.02, train_dir="moved")
    Path("moved").rename("train_dir")
    records = [*records_in("first"), *records_in("second")]
    first, second = (record.run for record in records if record.HasField("run"))
    assert (first.entity, first.project, first.run_group, first.tags) == ("team", "memory", RECALL["env"], ["quick"])
    config = {item.key: json.loads(item.value_json) for item in first.config.update}
    assert first.run_id == second.run_id and config["rnn_size"] == 32 and "train_dir" not in config

    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in each.history.item} for each in records
    ]
    sent = {row["global_step"]: row["reward/reward"] for row in rows if "reward/reward" in row}
    drawn = {point.env_steps: point.value for point in read_curve(RUN / ".summary/0", "reward/reward")}
    assert len(drawn) > 2 and sent == pytest.approx(drawn)

    train(train_for_env_steps=3500)  # it is never inherited
    assert not Path("wandb").exists()


def test_each_policys_curves_are_drawn_against_its_own_frames(offline_wandb):
    train(with_wandb=True, num_policies=2, train_for_env_steps=1000)
    metrics = [record.metric for record in records_in(".") if record.HasField("metric")]
    steps = {metric.name: metric.step_metric for metric in metrics}
    assert (steps["reward/reward"], steps["p1/reward/reward"]) == ("global_step", "p1/global_step")
    assert not any(metric.glob_name for metric in metrics)
