"""The work that every tool is timed on, in Sample Factory's flags, and the layouts that each tool may try."""

from dataclasses import dataclass, field, replace

Flags = dict[str, object]

OURS, SAMPLE_FACTORY, BASELINES, SBX, REJAX = "sample-forge", "Sample Factory", "Stable-Baselines3", "SBX", "rejax"
LAUNCH_TO_EXIT = "seconds from launch to exit"
WITH_IMAGES = ("doom", "pong")  # we use bfloat16 for these where the CPU has it, so they are timed in float32 too


@dataclass(frozen=True)
class Workload:
    title: str
    unit: str  # a steady speed's, or LAUNCH_TO_EXIT
    flags: Flags
    frames: dict[str, int]  # in one run of each tool. Sample Factory reports nothing in its first seconds
    layouts: dict[str, list[Flags]]
    peer_script: str = ""
    peers_of: str = ""  # the workload whose peers it is compared with, if it has none of its own
    own_flags: Flags = field(default_factory=dict)  # ours alone
    peer_flags: Flags = field(default_factory=dict)  # our defaults, spelt out for the peers


def workloads(cpus: int, bfloat16: bool) -> dict[str, Workload]:
    workers = max(count for count in (1, 2, 4, 8) if count <= cpus)

    def spread(envs: int, over: int = workers, **flags: object) -> Flags:
        return {"num_workers": over, "num_envs_per_worker": envs // over, **flags}

    def baselines(envs: int, threads: int) -> list[Flags]:
        return [{"envs": envs, "processes": processes, "threads": threads} for processes in (False, True)]

    def compiled(envs: int, **flags: object) -> list[Flags]:
        return [{"envs": envs, **flags, "xla_flags": each} for each in ("", "--xla_cpu_multi_thread_eigen=false")]

    half = max(1, workers // 2)
    cartpole = {"env": "CartPole-v1"}
    large_batches = {"batch_size": 2048, "num_batches_per_epoch": 16, "num_epochs": 1}
    single_envs = {
        SAMPLE_FACTORY: [spread(32, worker_num_splits=1, batched_sampling=True), spread(32, half, worker_num_splits=1)],
        BASELINES: baselines(32, 1)[:1],
        SBX: compiled(32, processes=False, threads=1),
    }
    works = {
        "cartpole": Workload(
            "CartPole, basic recipe",
            "steps/s",
            cartpole,
            {OURS: 600_000, SAMPLE_FACTORY: 250_000, BASELINES: 50_000, SBX: 70_000},
            {OURS: [{}], **single_envs},
            "sf_examples.train_gym_env",
            own_flags=_BASIC,
            peer_flags=_DEFAULTS,
        ),
        "launch": Workload(
            "CartPole, basic recipe, 100,000 steps",
            LAUNCH_TO_EXIT,
            cartpole,
            dict.fromkeys((OURS, BASELINES, SBX, REJAX), 100_000),
            {OURS: [{}], BASELINES: single_envs[BASELINES], SBX: single_envs[SBX], REJAX: compiled(32)},
            own_flags=_BASIC,
            peer_flags=_DEFAULTS,
        ),
        "vector_32": Workload(
            "CartPole, vector env of 32, basic recipe",
            "steps/s",
            cartpole,
            {OURS: 1_000_000, REJAX: 500_000},
            {OURS: [spread(1, 1, env_agents=32)], REJAX: compiled(32)},
            own_flags=_BASIC,
            peer_flags=_DEFAULTS,
        ),
        "vector_1024": Workload(
            "CartPole, vector env of 1,024, one epoch",
            "steps/s",
            cartpole | large_batches,
            {OURS: 5_000_000, REJAX: 2_000_000},
            {OURS: [spread(1, 1, env_agents=1024)], REJAX: compiled(1024)},
            own_flags=_BASIC,
            peer_flags={name: value for name, value in _DEFAULTS.items() if name not in large_batches},
        ),
        "halfcheetah": Workload(
            "MuJoCo HalfCheetah, our defaults",
            "steps/s",
            {"env": "mujoco_halfcheetah"},
            {OURS: 100_000, BASELINES: 25_000, SBX: 30_000},
            {OURS: [{}], BASELINES: baselines(16, 1), SBX: compiled(16, processes=False, threads=1)},
            peer_flags=_DEFAULTS | {"rollout": 128, "num_batches_per_epoch": 8, "num_epochs": 10},
        ),
        "doom": Workload(
            "Doom",
            "frames/s",
            _DOOM,
            {OURS: 120_000, SAMPLE_FACTORY: 60_000, BASELINES: 36_000},
            {
                OURS: [spread(32)],
                SAMPLE_FACTORY: [spread(32), spread(32, half), spread(32, half, worker_num_splits=1)],
                BASELINES: baselines(32, cpus),
            },
            "sf_examples.vizdoom.train_vizdoom",
            own_flags=_DOOM_AS_THE_PEERS,
        ),
        "ant": Workload(
            "MuJoCo Ant",
            "steps/s",
            _ANT,
            {OURS: 60_000, SAMPLE_FACTORY: 140_000, BASELINES: 28_000},
            {
                OURS: [spread(64)],
                SAMPLE_FACTORY: [spread(64), spread(64, worker_num_splits=1, batched_sampling=True)],
                BASELINES: baselines(64, 1),
            },
            "sf_examples.mujoco.train_mujoco",
            own_flags={"recompute_values": False},
        ),
        "pong": Workload(
            "Atari Pong",
            "frames/s",
            _PONG,
            {OURS: 40_000, SAMPLE_FACTORY: 36_000, BASELINES: 20_000},
            {
                OURS: [spread(8)],
                SAMPLE_FACTORY: [spread(8, async_rl=overlap, worker_num_splits=1) for overlap in (False, True)],
                BASELINES: baselines(8, cpus)[1:],
            },
            "sf_examples.atari.train_atari",
        ),
    }
    in_turn = {}
    for name, work in works.items():
        in_turn[name] = work
        if bfloat16 and name in WITH_IMAGES:
            in_turn[f"{name}_float32"] = replace(
                work,
                title=f"{work.title} in float32",
                layouts={OURS: work.layouts[OURS]},
                peers_of=name,
                own_flags={"precision": "float32"},
            )
    return in_turn


def _flags(env: str, **flags: object) -> Flags:
    return {"env": env, "actor_critic_share_weights": True, "normalize_input": True, "normalize_returns": True, **flags}


_BASIC: Flags = {"preset": "basic"}
_SMALL_MLP = {"encoder_mlp_layers": (64, 64), "nonlinearity": "tanh", "use_rnn": False, "recurrence": 1}
_DEFAULTS = {
    **_SMALL_MLP,
    **{"actor_critic_share_weights": False, "normalize_input": True, "normalize_returns": True, "learning_rate": 1e-3},
    **{"rollout": 32, "batch_size": 256, "num_batches_per_epoch": 4, "num_epochs": 4},
}
_DOOM = _flags(
    "doom_health_gathering_supreme",
    env_frameskip=4,
    res_w=128,
    res_h=72,
    encoder_conv_architecture="convnet_simple",
    encoder_conv_mlp_layers=512,
    nonlinearity="elu",
    use_rnn=True,
    rnn_type="gru",
    rnn_size=512,
    rollout=32,
    recurrence=32,
    batch_size=1024,
    num_batches_per_epoch=1,
    num_epochs=1,
    # The same learning settings too, so that the agents, and so the engines' work, stay alike.
    learning_rate=1e-4,
    gae_lambda=0.95,
    ppo_clip_ratio=0.1,
)
# What our defaults for Doom do differently from Sample Factory's.
_DOOM_AS_THE_PEERS: Flags = {
    "gamma": 0.99,
    "balance_loss_coeff": 0,
    "exploration_loss": "symmetric_kl",
}
_DOOM_AS_THE_PEERS |= {"exploration_loss_coeff": 0.001, "ppo_clip_value": 0.2, "max_grad_norm": 4, "adam_beta2": 0.999}
_ANT = _flags(
    "mujoco_ant",
    async_rl=False,
    rollout=64,
    batch_size=1024,
    num_batches_per_epoch=4,
    num_epochs=2,
    adaptive_stddev=False,
    initial_stddev=1.0,
    kl_loss_coeff=0.1,
    **_SMALL_MLP,
)
_PONG = _flags(
    "atari_pong",
    encoder_conv_architecture="convnet_atari",
    encoder_conv_mlp_layers=512,
    nonlinearity="relu",
    use_rnn=False,
    rollout=128,
    batch_size=256,
    num_batches_per_epoch=4,
    num_epochs=4,
    learning_rate=2.5e-4,
)


RSL_RL = "rsl_rl"
DRONES = "benchmarks.gpu.drones:make"
LEGGED_LAYERS = [512, 256, 128]  # mjlab's quadruped has these.


def as_in_rsl_rl(copies: int, layers: list[int]) -> list[str]:
    """Return the flags with which we do the work of rsl_rl's default PPO. We standardise inputs and returns besides."""
    return [
        *("--encoder_mlp_layers", *map(str, layers), "--nonlinearity=elu", "--actor_critic_share_weights=False"),
        *("--rollout=24", f"--batch_size={6 * copies}", "--num_batches_per_epoch=4", "--num_epochs=5"),
        *("--lr_schedule=kl_adaptive_minibatch", "--learning_rate=1e-3", "--exploration_loss_coeff=0.01"),
        *("--recompute_values=False", "--kl_loss_coeff=0", "--shuffle_minibatches=True"),
    ]
