"""The tuned path (uint8, channels last, cache-sized pieces, bfloat16) against plain float32."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from plain_reference import plain_model
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from sf_core.config.sections import ModelConfig
from sf_core.envs.spec import EnvSpec
from sf_core.errors import UsageError
from sf_core.models import devices, normalizers
from sf_core.models.actor_critic import ActorCritic
from sf_core.models.layers import Activation
from sf_core.models.normalizers import Normalizer
from sf_core.storage.checkpoint_format import CheckpointFormat

SPEC = EnvSpec(spaces.Box(0, 255, (3, 44, 52), np.uint8), spaces.Discrete(5))


@pytest.fixture(autouse=True)
def uneven_pieces(monkeypatch):
    monkeypatch.setattr(normalizers, "PIECE_VALUES", 5 * 3 * 44 * 52)


def on_disk(model, spec=SPEC):
    return CheckpointFormat(spec, {}).pack(model, torch.optim.SGD(model.parameters()), 0, 0, 0.0)["model"]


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
        actor_critic_share_weights=True,
        policy_head_gain=1.0,
    )
    model = ActorCritic(SPEC, config, precision)
    model.initialize()
    images = torch.randint(0, 256, (6, 3, 44, 52, 3), dtype=torch.uint8)
    model.normalizers["obs"].update(images.flatten(0, 1))
    state, starts = torch.randn(3, model.state_size), torch.rand(6, 3) < 0.25
    direction = torch.randn(6, 3, 5)

    weights = {name: tensor.requires_grad_() for name, tensor in on_disk(model).items()}
    logits, values = plain_model(weights, config, images, state, starts)
    ((logits * direction).sum() + values.square().sum()).backward()
    ours = model.to(device)({"obs": images.to(device)}, state.to(device), starts.to(device))
    ((ours.actions.parameters * direction.to(device)).sum() + ours.values.square().sum()).backward()

    tolerance = 1e-5 if precision is torch.float32 else 0.04
    assert relative_error(ours.actions.parameters, logits) < tolerance
    assert relative_error(ours.values, values) < tolerance
    assert (relative_error(ours.values, values) > 1e-4) == (precision is torch.bfloat16)
    for parameter in model.parameters():
        parameter.data = parameter.grad
    gradients = {name: gradient for name, gradient in on_disk(model).items() if "normalizer" not in name}
    assert len(gradients) == 16
    for name, gradient in gradients.items():
        assert relative_error(gradient, weights[name].grad) < tolerance, name


@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rnn_type", ["gru", "lstm", "attention"])
def test_acting_step_by_step_equals_learning_on_the_sequence(device, rnn_type, precision):
    config = ModelConfig(use_rnn=True, rnn_type=rnn_type, rnn_size=8, rnn_num_layers=2, decoder_mlp_layers=(6,))
    model = ActorCritic(SPEC, config, precision).to(device)
    images = torch.randint(0, 256, (5, 2, 44, 52, 3), dtype=torch.uint8, device=device)
    state, starts = torch.randn(2, model.state_size, device=device), torch.rand(5, 2, device=device) < 0.3
    state *= rnn_type != "attention"  # whose state says which of its slots are filled
    whole = model({"obs": images}, state, starts)
    model.for_acting()
    for step in range(5):
        _, values, state, _ = model.step({"obs": images[step]}, state, starts[step])
        assert_close(values[0], whole.values[step], atol=1e-5 if precision is torch.float32 else 0.02, rtol=0)


@pytest.mark.parametrize("rnn_type", ["gru", "lstm"])
def test_gradient_flows_back_to_the_episodes_start_and_no_further(rnn_type):
    core = ActorCritic(SPEC, ModelConfig(use_rnn=True, rnn_type=rnn_type, rnn_size=8)).network.first_trunk.core
    inputs = torch.randn(5, 1, 512, requires_grad=True)
    outputs, _ = core(inputs, torch.randn(1, core.state_size), torch.tensor([0, 0, 1, 0, 0]).bool()[:, None])
    outputs[-1].sum().backward()
    assert inputs.grad.flatten(1).any(1).tolist() == [False, False, True, True, True]


def test_the_resnet_matches_its_description(device):
    config = ModelConfig("resnet_impala", nonlinearity="elu", normalize_input=False, actor_critic_share_weights=True)
    model, images = ActorCritic(SPEC, config), torch.rand(7, 44, 52, 3)
    weights = {name.removeprefix("encoder.encoders.obs."): tensor for name, tensor in on_disk(model).items()}

    def apply(function, x, name, **options):
        return function(x, weights[f"{name}.weight"], weights[f"{name}.bias"], **options)

    x = images.permute(0, 3, 1, 2)
    for stage in (0, 4, 8):
        x = functional.max_pool2d(apply(functional.conv2d, x, f"conv_head.{stage}", padding=1), 3, 2, 1)
        for block in (f"conv_head.{stage + index}.res_block_core" for index in (2, 3)):
            inner = apply(functional.conv2d, functional.elu(x), f"{block}.1", padding=1)
            x = x + apply(functional.conv2d, functional.elu(inner), f"{block}.3", padding=1)
    x = functional.elu(apply(functional.linear, functional.elu(x).flatten(1), "mlp_layers.0"))
    blank = torch.zeros(7, 0, device=device), torch.zeros(7, dtype=torch.bool, device=device)
    values = model.to(device).step({"obs": images.to(device)}, *blank).values
    assert_close(values[0].cpu(), apply(functional.linear, x, "critic_linear")[:, 0], atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("name", "size"),
    [("convnet_simple", 2048), ("convnet_impala", 2592), ("convnet_atari", 3136), ("convnet_tiny", 3200)],
)
def test_each_convnet_gives_its_known_number_of_features(name, size):
    spec = EnvSpec(spaces.Box(0, 255, (4, 84, 84), np.uint8), spaces.Discrete(2))
    weights = on_disk(ActorCritic(spec, ModelConfig(name, actor_critic_share_weights=True)), spec)
    assert weights["encoder.encoders.obs.enc.mlp_layers.0.weight"].shape == (512, size)


@pytest.mark.parametrize("rnn_type", ["gru", "lstm"])
def test_a_separate_critic_with_stacked_layers_and_a_decoder_matches_torchs_own(device, rnn_type):
    spec = EnvSpec(spaces.Box(-1, 1, (3,)), spaces.Box(-1, 1, (2,)))
    sizes = {"encoder_mlp_layers": (), "rnn_size": 5, "rnn_num_layers": 3, "decoder_mlp_layers": (4,)}
    model = ActorCritic(spec, ModelConfig(use_rnn=True, rnn_type=rnn_type, normalize_input=False, **sizes))
    weights, obs, state = on_disk(model, spec), torch.randn(6, 2, 3), torch.randn(2, model.state_size)

    def plain(role, own_state, head):
        rnn = (nn.LSTM if rnn_type == "lstm" else nn.GRU)(3, 5, num_layers=3)
        rnn.load_state_dict({name: weights[f"{role}_core.core.{name}"] for name in rnn.state_dict()})
        layers = own_state.view(2, 3, -1).transpose(0, 1)
        hidden = tuple(part.contiguous() for part in layers.chunk(2, -1)) if rnn_type == "lstm" else layers.contiguous()
        x = rnn(obs, hidden)[0]
        x = (x @ weights[f"{role}_decoder.mlp.0.weight"].T + weights[f"{role}_decoder.mlp.0.bias"]).tanh()
        return x @ weights[f"{head}.weight"].T + weights[f"{head}.bias"]

    starts = torch.zeros(6, 2, dtype=torch.bool, device=device)
    ours = model.to(device)({"obs": obs.to(device)}, state.to(device), starts)
    actor_state, critic_state = state.chunk(2, -1)
    assert_close(ours.actions.mode().cpu(), plain("actor", actor_state, "action_parameterization.distribution_linear"))
    assert_close(ours.values.cpu(), plain("critic", critic_state, "critic_linear")[..., 0])


@pytest.mark.parametrize("adaptive", [False, True])
def test_a_gaussian_starts_at_its_deviation_which_follows_the_state_only_if_adaptive(adaptive):
    actions = spaces.Tuple([spaces.Box(-1, 1, (2,)), spaces.Discrete(3), spaces.Box(-1, 1, (1,))])
    model = ActorCritic(
        EnvSpec(spaces.Box(-1, 1, (3,)), actions), ModelConfig(adaptive_stddev=adaptive, initial_stddev=3)
    )
    model.initialize()
    model.normalizers["obs"].update(torch.randn(100, 3))
    output = model.step({"obs": torch.randn(4000, 3)}, torch.zeros(4000, 0), torch.zeros(4000, dtype=torch.bool))
    assert output.actions.sample(model.draw_noise(output.values.shape[1]))[0].std(0).tolist() == pytest.approx(
        [3, 3, (2 / 3) ** 0.5, 3], rel=0.05
    )
    assert (output.actions.parameters[0, :, 2].std().item() > 1e-5) == adaptive


def test_with_a_skip_the_heads_read_the_encoder_and_the_core():
    spec = EnvSpec(spaces.Box(-1, 1, (3,)), spaces.Discrete(2))
    config = ModelConfig(
        encoder_mlp_layers=(), use_rnn=True, rnn_size=4, rnn_skip=True, normalize_input=False, value_head_gain=0.25
    )
    model, obs = ActorCritic(spec, config), torch.randn(5, 3)
    model.initialize()
    output = model.step({"obs": obs}, torch.zeros(5, 8), torch.zeros(5, dtype=torch.bool))
    assert_close(output.features[0], torch.cat([obs, output.state[:, :4]], -1))
    assert on_disk(model, spec)["critic_linear.weight"].norm().item() == pytest.approx(0.25)


def test_statistics_leave_out_invalid_samples():
    values, valid = torch.tensor([[50.0], [1], [2], [-9], [6]]), torch.tensor([0, 1, 1, 0, 1]).bool()[:, None]
    masked, plain = (Normalizer((1,), running=True, relative=True) for _ in range(2))
    masked.update(values, valid)
    plain.update(torch.tensor([[1.0], [2], [6]]))
    assert_close(masked.state_dict(), plain.state_dict())


@pytest.mark.parametrize(("seed", "mean"), [(0, 0.0), (1, -40.0), (2, 1e5)])
def test_running_statistics_match_numpy(device, seed, mean):
    random = np.random.default_rng(seed)
    batches = [random.normal(mean, [1, 30], (size, 2)).astype(np.float32) for size in (20_000, 500, 9_000)]
    normalizer = Normalizer((2,), running=True, relative=False, offset=mean, divisor=0.5).to(device)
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
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {instructions: True}, raising=False)
    assert devices.cpu_has_native_bfloat16() == torch.ops.mkldnn._is_mkldnn_bf16_supported()


def test_emulated_bfloat16_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_f": True, "avx512_bf16": False}, raising=False)
    with pytest.raises(UsageError, match="emulates"):
        devices.choose_precision("bfloat16", torch.device("cpu"), True)


def test_the_quick_elu_is_pytorchs_in_float32():
    x = torch.cat([torch.linspace(-30, 30, 10_001), torch.logspace(-9, 38, 200), -torch.logspace(-9, 38, 200)])
    ours, plain = Activation("elu", in_place=True)(x.requires_grad_().clone()), functional.elu(x.double())
    assert_close(ours, plain.float(), atol=2e-7, rtol=0)
    assert_close(torch.autograd.grad(ours.sum(), x), torch.autograd.grad(plain.sum(), x), atol=2e-7, rtol=0)


def test_the_tabulated_elu_is_pytorchs_for_every_bfloat16():
    every = torch.arange(1 << 16).to(torch.int16).view(torch.bfloat16).view(4, 16, 32, 32).permute(0, 3, 1, 2)
    results = []
    for elu in (Activation("elu", in_place=True), torch.nn.functional.elu_):
        x = every.clone().requires_grad_()
        results.append((y := elu(x.clone()), torch.autograd.grad(y, x, torch.ones_like(y))))
    torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True)
