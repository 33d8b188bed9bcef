"""The tuned path (uint8, channels last, cache-sized pieces, bfloat16) against plain float32."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from plain_reference import plain_model
from torch.testing import assert_close

from sf_core.config.sections import ModelConfig
from sf_core.envs.spec import EnvSpec
from sf_core.errors import UsageError
from sf_core.experiment.checkpoint_format import CheckpointFormat
from sf_core.models import devices, normalizers
from sf_core.models.actor_critic import ActorCritic
from sf_core.models.normalizers import Normalizer

SPEC = EnvSpec(spaces.Box(0, 255, (3, 44, 52), np.uint8), spaces.Discrete(5))


@pytest.fixture(autouse=True)
def uneven_pieces(monkeypatch):
    monkeypatch.setattr(normalizers, "PIECE_VALUES", 5 * 3 * 44 * 52)


def on_disk(model):
    return CheckpointFormat(SPEC, {}).pack(model, torch.optim.SGD(model.parameters()), 0, 0, 0.0)["model"]


def relative_error(ours, plain):
    return ((ours.cpu() - plain).norm() / plain.norm()).item()


@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("rnn_type", "nonlinearity"), [("gru", "elu"), ("lstm", "tanh")])
def test_outputs_and_gradients_match_plain_float32(device, precision, rnn_type, nonlinearity):
    config = ModelConfig(
        encoder_conv_mlp_layers=(24,),
        use_rnn=True,
        rnn_type=rnn_type,
        rnn_size=16,
        nonlinearity=nonlinearity,
        obs_subtract_mean=10.0,
        obs_scale=255.0,
    )
    model = ActorCritic(SPEC, config, precision)
    model.initialize()
    images = torch.randint(0, 256, (6, 3, 44, 52, 3), dtype=torch.uint8)
    model.encoders[0].normalizer.update(images.flatten(0, 1))
    state, starts = torch.randn(3, model.core.state_size), torch.rand(6, 3) < 0.25
    direction = torch.randn(6, 3, 5)

    weights = {name: tensor.requires_grad_() for name, tensor in on_disk(model).items()}
    logits, values = plain_model(weights, config, images, state, starts)
    ((logits * direction).sum() + values.square().sum()).backward()
    ours = model.to(device)({"obs": images.to(device)}, state.to(device), starts.to(device))
    ((ours.actions.logits * direction.to(device)).sum() + ours.values.square().sum()).backward()

    tolerance = 1e-5 if precision is torch.float32 else 0.04
    assert relative_error(ours.actions.logits, logits) < tolerance
    assert relative_error(ours.values, values) < tolerance
    assert (relative_error(ours.values, values) > 1e-4) == (precision is torch.bfloat16)
    for parameter in model.parameters():
        parameter.data = parameter.grad
    gradients = {name: gradient for name, gradient in on_disk(model).items() if "normalizer" not in name}
    assert len(gradients) == 16
    for name, gradient in gradients.items():
        assert relative_error(gradient, weights[name].grad) < tolerance, name


@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rnn_type", ["gru", "lstm"])
def test_acting_step_by_step_equals_learning_on_the_sequence(device, rnn_type, precision):
    model = ActorCritic(SPEC, ModelConfig(use_rnn=True, rnn_type=rnn_type, rnn_size=8), precision).to(device)
    images = torch.randint(0, 256, (5, 2, 44, 52, 3), dtype=torch.uint8, device=device)
    state, starts = torch.randn(2, model.core.state_size, device=device), torch.rand(5, 2, device=device) < 0.3
    whole = model({"obs": images}, state, starts)
    model.for_acting()
    for step in range(5):
        _, values, state = model.step({"obs": images[step]}, state, starts[step])
        assert_close(values[0], whole.values[step], atol=1e-5 if precision is torch.float32 else 0.02, rtol=0)


@pytest.mark.parametrize("rnn_type", ["gru", "lstm"])
def test_gradient_flows_back_to_the_episodes_start_and_no_further(rnn_type):
    core = ActorCritic(SPEC, ModelConfig(use_rnn=True, rnn_type=rnn_type, rnn_size=8)).core
    inputs = torch.randn(5, 1, 512, requires_grad=True)
    outputs, _ = core(inputs, torch.randn(1, core.state_size), torch.tensor([0, 0, 1, 0, 0]).bool()[:, None])
    outputs[-1].sum().backward()
    assert inputs.grad.flatten(1).any(1).tolist() == [False, False, True, True, True]


@pytest.mark.parametrize(("seed", "mean"), [(0, 0.0), (1, -40.0), (2, 1e5)])
def test_running_statistics_match_numpy(device, seed, mean):
    random = np.random.default_rng(seed)
    batches = [random.normal(mean, [1, 30], (size, 2)).astype(np.float32) for size in (20_000, 500, 9_000)]
    normalizer = Normalizer((2,), running=True, offset=mean, divisor=0.5).to(device)
    for batch in batches:
        normalizer.update(torch.from_numpy(batch).to(device))

    everything = (np.concatenate(batches).astype(np.float64) - mean) / 0.5
    np.testing.assert_allclose(normalizer.running_mean.cpu(), everything.mean(0), atol=1e-3)
    np.testing.assert_allclose(normalizer.running_var.cpu(), everything.var(0), rtol=1e-3)
    normalized = normalizer(torch.tensor([[mean + 2, mean + 3000]], device=device))
    np.testing.assert_allclose(normalized.cpu(), [[2, 5]], atol=0.05)


@pytest.mark.parametrize(
    ("native", "images", "expected"),
    [(True, True, torch.bfloat16), (True, False, torch.float32), (False, True, torch.float32)],
)
def test_bfloat16_is_chosen_only_where_it_is_native_and_pays(monkeypatch, native, images, expected):
    monkeypatch.setattr(devices, "cpu_has_native_bfloat16", lambda: native)
    assert devices.choose_precision("auto", torch.device("cpu"), images) is expected
    assert devices.choose_precision("auto", torch.device("cuda"), images) is torch.float32


@pytest.mark.parametrize("instructions", ["avx512_bf16", "amx_bf16"])
def test_native_bfloat16_needs_both_the_instructions_and_a_library_that_uses_them(monkeypatch, instructions):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {instructions: True})
    assert devices.cpu_has_native_bfloat16() == torch.ops.mkldnn._is_mkldnn_bf16_supported()


def test_emulated_bfloat16_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_f": True, "avx512_bf16": False})
    with pytest.raises(UsageError, match="emulates"):
        devices.choose_precision("bfloat16", torch.device("cpu"), True)
