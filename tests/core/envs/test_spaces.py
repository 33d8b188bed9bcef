"""Any fixed-size space, as an observation and as an action."""

import json
import pickle

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array

from sf_core.envs.spec import EnvSpec
from sf_core.errors import EnvFault, UsageError

SOME = spaces.Discrete(2)
LEAVES = [
    spaces.Discrete(3, start=-1),
    spaces.Discrete(1),
    spaces.MultiDiscrete([[2, 3], [4, 4]], np.int16, start=[[5, -2], [0, 1]]),
    spaces.MultiBinary([2, 3]),
    spaces.Box(10, 20, (2, 3)),
    spaces.Box(0.1, 0.7, (), np.float64),
    spaces.Box(np.float32([0, -np.inf, -np.inf]), np.float32([np.inf, -5, np.inf])),
    spaces.Box(np.finfo(np.float32).min, np.finfo(np.float32).max, (1,)),
    spaces.Box(-3, 4, (2,), np.int32),
    spaces.Box(0, 255, (6, 5, 3), np.uint8),
    spaces.Box(0, 1, (3,), bool),
    spaces.Text(3, min_length=3, charset="xyz"),
]


def random_space(random, depth=3):
    kind = random.integers(5) if depth else 4
    if kind > 2:
        return LEAVES[random.integers(len(LEAVES))]
    parts = [random_space(random, depth - 1) for _ in range(random.integers(1, 4))]
    if kind == 0:
        return spaces.Dict([(f"key.{len(parts) - index}", part) for index, part in enumerate(parts)])
    return spaces.Tuple(parts) if kind == 1 else spaces.OneOf(parts)


SPACES = LEAVES + [random_space(np.random.default_rng(seed)) for seed in range(30)]


def encoded(spec, observation, info=None, leading=()):
    return {key: np.asarray(value, float) for key, value in spec.read(observation, info or {}, leading).items()}


@pytest.mark.parametrize("space", SPACES, ids=range(len(SPACES)))
def test_every_row_becomes_an_action_in_the_space(space):
    layout, random = pickle.loads(pickle.dumps(EnvSpec(SOME, space))).actions, np.random.default_rng(0)
    rows = layout.sample(random, None, 20)
    reals = np.concatenate([[part.continuous] * part.columns for part in layout.parts])
    rows[:, reals] *= random.choice([1, 1e4], (20, 1))
    assert all(action in space for action in layout.decode_each(rows))
    if "OneOf" not in str(space) and "Text" not in str(space):  # Gymnasium batches those as plain tuples
        assert layout.decode(rows) in batch_space(space, 20)


@pytest.mark.parametrize("space", SPACES, ids=range(len(SPACES)))
def test_observations_lose_nothing_and_read_the_same_in_a_batch(space):
    spec = EnvSpec(space, SOME)
    space.seed(0)
    samples = [space.sample() for _ in range(6)]
    singles = [encoded(spec, sample) for sample in samples]
    assert {key: value.shape for key, value in singles[0].items()} == {k: s for k, (s, _) in spec.inputs.items()}
    assert len({json.dumps(each, default=np.ndarray.tolist) for each in singles}) == len(set(map(repr, samples)))
    batch = encoded(spec, concatenate(space, samples, create_empty_array(space, 6)), leading=(6,))
    np.testing.assert_equal(batch, {key: np.stack([each[key] for each in singles]) for key in batch})


@pytest.mark.parametrize("space", SPACES, ids=range(len(SPACES)))
def test_spaces_survive_a_checkpoint(space):
    restored = EnvSpec.from_plain(json.loads(json.dumps(EnvSpec(space, space).to_plain())))
    assert restored.observation_space == restored.action_space == space


@pytest.mark.parametrize("space", LEAVES[:4])
def test_discrete_values_are_coded_as_gymnasium_codes_them(space):
    sample = space.sample()
    np.testing.assert_array_equal(encoded(EnvSpec(space, SOME), sample)["obs"], spaces.flatten(space, sample))


@pytest.mark.parametrize(
    ("shape", "dtype", "stored", "axes"),
    [
        ((7, 7, 3), np.uint8, (7, 7, 3), (0, 1, 2)),
        ((7, 7, 20), np.uint8, (7, 7, 20), (0, 1, 2)),
        ((20, 7, 7), np.float32, (7, 7, 20), (1, 2, 0)),
        ((3, 72, 128), np.uint8, (72, 128, 3), (1, 2, 0)),
        ((210, 160, 3), np.uint8, (210, 160, 3), (0, 1, 2)),
        ((84, 84), np.uint8, (84, 84, 1), (0, 1)),
        ((4, 9, 8, 3), np.uint8, (9, 8, 12), (1, 2, 0, 3)),
        ((4, 3, 9, 8), np.uint8, (9, 8, 12), (2, 3, 0, 1)),
        ((5, 5), np.float32, (25,), (0, 1)),
        ((4, 128), np.uint8, (512,), (0, 1)),
    ],
)
def test_images_are_told_from_vectors_and_stored_channels_last(shape, dtype, stored, axes):
    space = spaces.Box(0, 255, shape, dtype)
    sample = space.sample()
    np.testing.assert_array_equal(encoded(EnvSpec(space, SOME), sample)["obs"], sample.transpose(axes).reshape(stored))


def test_box_actions_by_hand():
    def decoded(space, values, rescale=True):
        rows = np.float32(values)[:, None]
        return EnvSpec(SOME, space, rescale_actions=rescale).actions.decode(rows)[:, 0].tolist()

    assert decoded(spaces.Box(10, 20, (1,)), [-3, -1, 0, 0.5, 2]) == [10, 10, 15, 17.5, 20]
    assert decoded(spaces.Box(10, 20, (1,)), [0, 12, 50], rescale=False) == [10, 12, 20]
    assert decoded(spaces.Box(10, np.inf, (1,)), [-5, 0, 5]) == [10, 11, 16]
    assert decoded(spaces.Box(0, 2, (1,), int), [-0.4, -0.3, 0.3, 0.4]) == [0, 1, 1, 2]  # each gets a third


@pytest.mark.parametrize(
    ("space", "mask", "allowed"),
    [
        (spaces.Discrete(3), [0, 1, 1], "011"),
        (spaces.MultiDiscrete([2, 3]), np.float32([1, 0, 0, 1, 1]), "10011"),
        (spaces.MultiDiscrete([2, 3]), (np.int8([1, 0]), np.int8([0, 1, 1])), "10011"),
        (spaces.MultiBinary(3), np.int8([0, 1, 2]), "100111"),
        (spaces.Tuple([spaces.Box(0, 1), SOME]), (None, [0, 1]), "01"),
        (spaces.Dict(a=SOME, b=spaces.Discrete(3)), {"b": [1, 0, 0]}, "11100"),
    ],
)
def test_masks_are_read_flat_or_nested_and_random_play_obeys_them(space, mask, allowed):
    spec = EnvSpec(SOME, space, mask_in_info=True)
    read = spec.read(0, {"action_mask": mask})["action_mask"]
    assert "".join(str(int(bit)) for bit in read) == allowed
    rows = spec.actions.sample(np.random.default_rng(0), read, 100)[:, -len(spec.actions.choices) :]
    options = rows + np.cumsum([0, *spec.actions.choices[:-1]])
    assert set(options.ravel()) == set(read.nonzero()[0])


@pytest.mark.parametrize(
    ("observation", "mask", "message"),
    [(2, None, "is 2, which is not in Discrete"), (0, [1, 1], "Give 5 values"), (0, [1, 1, 0, 0, 0], "allows no")],
)
def test_values_outside_their_space_are_named(observation, mask, message):
    with pytest.raises(EnvFault, match=message):
        EnvSpec(SOME, spaces.MultiDiscrete([2, 3]), mask_in_info=True).read(observation, {"action_mask": mask})


@pytest.mark.parametrize(
    "space", [spaces.Text(5), spaces.Sequence(SOME), spaces.Graph(spaces.Box(0, 1), None)], ids=lambda space: str(space)
)
def test_variable_size_spaces_are_refused_by_name(space):
    name = type(space).__name__
    with pytest.raises(UsageError, match=f"Observation 'note/1' is a {name} space"):
        EnvSpec(spaces.Dict(note=spaces.Tuple([SOME, space])), SOME)
    with pytest.raises(UsageError, match=f"The action space is a {name} space"):
        EnvSpec(SOME, space)
