"""Reading and writing event files, against TensorBoard's own code."""

from contextlib import closing
from pathlib import Path

import numpy as np
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter

from sf_core.storage.summaries import CurveReader, Summaries, event_files


def points_of(curves):
    return {tag: [point[:2] for point in points] for tag, points in curves.items()}


def test_tensorboard_reads_ours_and_we_read_its_files():
    with closing(Summaries(Path("ours"), 0)) as summaries:
        summaries.write([("a", 0.0, 1), ("b", -2.5, 1), ("a", 4.0, 2**40)])
    theirs = EventAccumulator("ours").Reload()
    assert [(each.step, each.value) for each in theirs.Scalars("a")] == [(1, 0), (2**40, 4)]
    with SummaryWriter("theirs") as writer:
        writer.add_scalar("a", 0.0, 3), writer.add_text("note", "no curve", 4), writer.add_scalar("a", 0.9, 5)
    assert points_of(CurveReader(Path("theirs")).read()) == {"a": [(3, 0.0), (5, 0.9)]}


def test_a_value_is_the_shortest_number_that_its_float32_stands_for():
    random = np.random.default_rng(0)
    scaled = random.normal(size=3000) * 10.0 ** random.integers(-12, 12, 3000)
    values = np.float32([*scaled, *random.random(500).round(3), 0, np.inf, np.nan, 1000, 0.001, 16_777_216])
    with closing(Summaries(Path("run"), 0)) as summaries:
        summaries.write(("a", value, step) for step, value in enumerate([*values, 3e38, 1e-44], 1))
    *read, largest, smallest = (point.value for point in CurveReader(Path("run")).read()["a"])
    np.testing.assert_array_equal(read, [float(str(value)) for value in values])
    assert (np.float32(largest), np.float32(smallest)) == (np.float32(3e38), np.float32(1e-44))


def test_a_reader_follows_a_run_through_half_a_record_a_resume_and_damage():
    reader = CurveReader(folder := Path("run"))
    assert not reader.read()
    with closing(Summaries(folder, 0)) as summaries:
        summaries.write([("a", 1.0, 10), ("a", 2.0, 20), ("a", 3.0, 30)])
    whole = (file := event_files(folder)[0]).read_bytes()
    file.write_bytes(whole[:-3])
    assert points_of(reader.read()) == {"a": [(10, 1), (20, 2)]}
    file.write_bytes(whole)
    assert points_of(reader.read()) == {"a": [(10, 1), (20, 2), (30, 3)]}

    with closing(Summaries(folder, 10)) as summaries:
        summaries.write([("a", 5.0, 20), ("a", 6.0, 30)])
    assert points_of(reader.read()) == {"a": [(10, 1), (20, 5), (30, 6)]}
    file.write_bytes(whole)  # The points of lost work may also be left in an earlier file.
    assert points_of(CurveReader(folder).read()) == {"a": [(10, 1), (20, 5), (30, 6)]}

    latest = event_files(folder)[1]
    latest.write_bytes(latest.read_bytes().replace(np.float32(6).tobytes(), np.float32(7).tobytes()))
    assert points_of(CurveReader(folder).read()) == {"a": [(10, 1), (20, 5)]}
