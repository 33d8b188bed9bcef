"""The flags of training, grouped by the part of the system that reads them. The help derives from these sections.

Each algorithm and each env family declares further sections of its own.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from sf_core.config.flags import Inherit, Section, build_section, flag
from sf_core.errors import UsageError

NEVER = Inherit.NEVER
IF_TYPED = Inherit.IF_TYPED
FIXED = Inherit.FIXED

_SIZE: dict[str, Any] = {"inherit": FIXED, "at_least": 1, "at_most": 16_384}  # A saved config may ask for anything.

MOST_POLICIES = 64
MOST_PROCESSES = 4096
# These are the largest numbers that PyTorch holds.
LARGEST_FLOAT = 3.4e38
LARGEST_INT = 2**63 - 1
NO_BUDGET = 10**10  # frames
ROUNDS = 40
DEFAULT_EXPERIMENT = "default_experiment"

ConvnetName = Literal["convnet_simple", "convnet_impala", "convnet_atari", "convnet_tiny", "resnet_impala"]
DeviceName = Literal["auto", "cpu", "gpu", "cuda", "cuda:N"]  # N stands for a number


@dataclass(frozen=True)
class LocationConfig:
    """Run folder"""

    experiment: str = flag(
        DEFAULT_EXPERIMENT,
        "Name of the run's folder inside train_dir. Without one, another experiment gets a numbered folder, "
        "and playback takes the latest.",
        inherit=NEVER,
    )
    train_dir: str = flag("train_dir", "Folder that holds the runs.", inherit=NEVER)
    load_checkpoint_kind: Literal["latest", "best"] = flag("latest", "Which checkpoint to load.", inherit=NEVER)
    checkpoint: str = flag("", "A checkpoint file to play, in place of the latest or the best.", inherit=NEVER)
    policy_index: int = flag(0, "Which policy to use, of a run that has several.", inherit=NEVER, at_least=0)

    def __post_init__(self) -> None:
        if self.experiment.startswith("/") or {"", ".", ".."} & set(self.experiment.rstrip("/").split("/")):
            raise UsageError(
                f"--experiment must name a folder inside train_dir, not {self.experiment!r}. "
                "Use --train_dir for another place."
            )


@dataclass(frozen=True)
class RunConfig:
    """Run"""

    env: str = flag("", "One of our env names, a Gymnasium id, module:Id, module:function, or a Doom .cfg file.")
    preset: str = flag(
        "",
        "Other defaults: basic for less work per step, sample_factory for that tool's own, fast for Doom and Atari.",
        inherit=FIXED,
    )
    seed: int | None = flag(None, "Seeds the model, the envs and sampling. Default: random.", inherit=FIXED, at_least=0)
    restart_behavior: Literal["resume", "restart", "overwrite"] = flag(
        "resume", "If the run exists: carry it on, move it to NAME_old0001, or delete it.", inherit=NEVER
    )
    train_for_env_steps: int = flag(NO_BUDGET, "Stop after this many frames in all, earlier runs included.", at_least=1)
    train_for_seconds: float | None = flag(
        None, "Stop after training for this long, start-up left out.", inherit=NEVER, above=0
    )
    warm_start: str = flag(
        "", "Another run's folder, or a checkpoint, whose weights and settings a new run begins with.", inherit=NEVER
    )

    demonstrations: str = flag(
        "", "A Minari data set, by its folder or id, that a new replay buffer begins with.", inherit=NEVER
    )
    next_stage: bool = flag(
        False,
        "Resume although the env's files have changed, or its code gives it other arguments or wrappers.",
        inherit=NEVER,
    )

    def period(self, chosen: int | None, longest: int) -> int:
        """Return the frames between two rounds of something that a run should see many of."""
        return chosen or max(1, min(longest, self.train_for_env_steps // ROUNDS))


@dataclass(frozen=True)
class WrappersConfig:
    """Env wrappers"""

    env_wrappers: tuple[str, ...] = flag(
        (), "Wrappers to apply in turn: one of Gymnasium's, or module:Name. Each may have arguments, as Name(1, x=2)."
    )
    replace_normalizers: bool = flag(
        True,
        "Turn off the wrappers that standardise observations or rewards, since our own normalisers are saved.",
        inherit=FIXED,
    )


@dataclass(frozen=True)
class RecoveryConfig:
    """Recovery"""

    max_restarts: int = flag(
        10, "Faults of envs, processes and updates to recover from within the window. 0: fail at once.", at_least=0
    )
    restart_window_sec: float = flag(3600.0, "Seconds for which a fault counts against --max_restarts.", above=0)
    heartbeat_reporting_interval: float = flag(
        180.0,
        "A process that sends no heartbeat for this many seconds has hung. Building an env may take ten times as long.",
        inherit=NEVER,
        above=0,
    )
    rank_timeout_sec: float = flag(
        300.0, "Under torchrun, a rank that keeps the others waiting this long is lost.", inherit=NEVER, above=0
    )


@dataclass(frozen=True)
class LayoutConfig:
    """Processes and devices"""

    device: DeviceName = flag(
        "auto",
        "Where the learner and inference workers run. auto: a GPU if there is one, unless the model is too small.",
        inherit=NEVER,
    )
    precision: Literal["auto", "float32", "bfloat16"] = flag(
        "auto",
        "Arithmetic of training. auto: TF32 on a GPU that has it, and bfloat16 for images on a CPU that has that.",
        inherit=NEVER,
    )
    compile: Literal["auto", "on", "off"] = flag(
        "auto",
        "Compile acting and learning for the CPU. auto: a small model without images, unless the run is very short.",
        inherit=NEVER,
    )
    inference: Literal["auto", "worker", "inline"] = flag(
        "auto",
        "Choose actions in inference workers, or on the CPU inside each rollout worker. "
        "auto: worker with a GPU, unless the run is deterministic.",
        inherit=IF_TYPED,
    )
    async_rl: bool = flag(True, "Keep sampling while the learner works. False is synchronous PPO.")
    deterministic: bool | None = flag(
        None,
        "Make the same seed, flags and machine give the same weights, however the processes are timed. "
        "Default: on with --seed, for one policy on the CPU with a budget in frames.",
        inherit=IF_TYPED,
    )
    serial_mode: bool = flag(False, "Run everything in one process, for debuggers.", inherit=NEVER)
    transport: Literal["sockets", "signal_slot"] = flag(
        "sockets",
        "What carries signals between processes. signal_slot: faster-fifo queues, from the signal-slot extra.",
        inherit=NEVER,
    )
    num_workers: int | None = flag(
        None,
        "Rollout workers. Default: sized from the usable CPUs.",
        inherit=IF_TYPED,
        at_least=1,
        at_most=MOST_PROCESSES,
    )
    num_envs_per_worker: int | None = flag(
        None,
        "Envs in each worker. Default: enough for one rollout of all to fill a batch.",
        inherit=IF_TYPED,
        at_least=1,
    )
    worker_num_splits: int | None = flag(
        None,
        "Groups of envs that a worker alternates between. Default: 2 with inference workers, else 1.",
        inherit=IF_TYPED,
        at_least=1,
    )
    policy_workers_per_policy: int | None = flag(
        None,
        "Inference workers for each policy, with --inference=worker. Default: 1, or more on a large GPU machine.",
        inherit=IF_TYPED,
        at_least=1,
        at_most=MOST_PROCESSES,
    )
    learner_threads: int | None = flag(
        None,
        "CPU threads of the learner. Default: as many as sampling leaves.",
        inherit=IF_TYPED,
        at_least=1,
        at_most=MOST_PROCESSES,
    )
    num_batches_to_accumulate: int = flag(
        2, "Batches that may wait for the learner before asynchronous sampling pauses.", at_least=1
    )
    set_workers_cpu_affinity: bool = flag(True, "Pin each rollout worker, and its simulators, to its own CPUs.")
    default_niceness: int = flag(
        0, "Niceness to add to every process that the run starts.", inherit=NEVER, at_least=-20, at_most=19
    )
    decorrelate_envs_on_one_worker: bool = flag(
        True, "Start each env after a different amount of random play, so that episodes do not move in step."
    )


@dataclass(frozen=True)
class CudaConfig:
    """GPU optimisations"""

    fused_rnn: bool = flag(True, "Take each step of a GRU or an LSTM with PyTorch's fused cell.", inherit=NEVER)
    overlap_copies: bool = flag(False, "Upload the next batch while the GPU learns from this one.", inherit=NEVER)
    cuda_graphs: bool = flag(False, "Replay each inference worker's pass as a CUDA graph.", inherit=NEVER)
    cuda_graph_updates: bool = flag(False, "Replay the learner's whole update as a CUDA graph.", inherit=NEVER)
    inference_gpus: tuple[int, ...] = flag(
        (),
        "CUDA devices that inference workers take in turn. Default: the learners', or spare ones.",
        inherit=NEVER,
        at_least=0,
    )


@dataclass(frozen=True)
class ModelConfig:
    """Model"""

    encoder_conv_architecture: ConvnetName = flag(
        "convnet_simple", "Convolutions for images. One too small for them gets a small convnet.", inherit=FIXED
    )
    encoder_conv_mlp_layers: tuple[int, ...] = flag((512,), "Layers after the convolutions.", **_SIZE)
    encoder_mlp_layers: tuple[int, ...] = flag((64, 64), "Layers for vector observations.", **_SIZE)
    encoder_per_key: bool = flag(
        False,
        "Give each vector of a Dict its own layers, as Sample Factory does. Otherwise they are read as one.",
        inherit=FIXED,
    )
    measurement_mlp_layers: tuple[int, ...] = flag(
        (), "If given, layers for the observation 'measurements' alone, whose features then come last.", **_SIZE
    )
    nonlinearity: Literal["elu", "relu", "tanh"] = flag("tanh", "Activation after each layer.", inherit=FIXED)
    use_rnn: bool = flag(False, "Put a recurrent core after the encoder.", inherit=FIXED)
    rnn_type: Literal["gru", "lstm", "attention"] = flag("gru", "Kind of recurrent core.", inherit=FIXED)
    attention_window: int = flag(
        32, "Steps that the attention core sees, the current one included.", inherit=FIXED, at_least=2, at_most=1024
    )
    rnn_size: int = flag(512, "Width of the recurrent core.", **_SIZE)
    rnn_num_layers: int = flag(1, "Layers of the recurrent core.", inherit=FIXED, at_least=1, at_most=64)
    rnn_skip: bool = flag(
        False,
        "Pass the encoder's features on beside the core's outputs, not only through it.",
        inherit=FIXED,
    )
    use_last_action: bool = flag(
        False, "Show a model with memory its last action. Default: yes, unless it sees images.", inherit=FIXED
    )
    use_last_reward: bool = flag(
        False, "Show a model with memory its last reward. policy.act then needs reward=.", inherit=FIXED
    )
    decoder_mlp_layers: tuple[int, ...] = flag(
        (),
        "Layers between the core and the heads. Default: one of 256 if an image joins other keys without a core.",
        **_SIZE,
    )
    actor_critic_share_weights: bool = flag(
        False, "False gives the critic its own encoder, core and decoder.", inherit=FIXED
    )
    adaptive_stddev: bool = flag(
        False, "Compute a Gaussian's deviation from the state, instead of learning one.", inherit=FIXED
    )
    continuous_tanh_scale: float = flag(
        0.0, "Squash a Gaussian's means to within this, unless its deviation adapts. 0: no.", inherit=FIXED, at_least=0
    )
    policy_initialization: Literal["orthogonal", "xavier_uniform", "torch_default"] = flag(
        "orthogonal", "First weights of the linear and convolutional layers. Biases start at 0.", inherit=FIXED
    )
    policy_init_gain: float = flag(1.0, "Scale of orthogonal or Xavier first weights.", inherit=FIXED, above=0)
    initial_stddev: float = flag(0.6, "A Gaussian's deviation at the start of a run.", inherit=FIXED, above=0)
    policy_head_gain: float = flag(0.01, "Scale of the policy head's first weights.", inherit=FIXED, above=0)
    value_head_gain: float = flag(1.0, "Scale of the value head's first weights.", inherit=FIXED, above=0)
    rescale_actions: bool = flag(
        True, "Map -1 and 1 to a Box action's bounds. Actions are clipped either way.", inherit=FIXED
    )
    squash_actions: bool = flag(
        False, "Pass a Box action through tanh first, so that it never needs clipping.", inherit=FIXED
    )
    obs_keys: tuple[str, ...] = flag((), "The keys of a Dict observation to use. Default: all.", inherit=FIXED)
    critic_obs_keys: tuple[str, ...] = flag(
        (),
        "Keys that the critic alone sees. A played or exported policy does not need them. "
        "Default: critic and privileged_state.",
        inherit=FIXED,
    )
    grid_keys: tuple[str, ...] = flag(
        (),
        "Observations that hold codes, not amounts, and are read bit by bit. A plain one is called obs. "
        "Default: small images whose first values are all under 16.",
        inherit=FIXED,
    )
    obs_subtract_mean: float = flag(0.0, "Subtracted from a plain observation, or the key 'obs'.", inherit=FIXED)
    obs_scale: float = flag(1.0, "Then divides it.", inherit=FIXED, above=0, at_most=LARGEST_FLOAT)
    normalize_input: bool = flag(True, "Standardise each observed value by its running statistics.", inherit=FIXED)
    normalize_input_keys: tuple[str, ...] | None = flag(None, "Standardise only these. Default: all.", inherit=FIXED)
    normalize_returns: bool = flag(True, "Train the critic on standardised returns.", inherit=FIXED)
    normalization: Literal["relative", "clipped"] = flag(
        "relative",
        "relative: the units of observations and rewards make no difference, and outliers are squashed. "
        "clipped: Sample Factory's, which clips at 5 deviations and suits numbers near 1.",
        inherit=FIXED,
    )

    @property
    def is_relative(self) -> bool:
        return self.normalization == "relative"

    def normalizes(self, key: str) -> bool:
        return self.normalize_input and (self.normalize_input_keys is None or key in self.normalize_input_keys)


@dataclass(frozen=True)
class BatchConfig:
    """Batches"""

    rollout: int = flag(32, "Steps in one trajectory.", at_least=1)
    recurrence: int = flag(-1, "Steps of backpropagation through time. -1: the rollout with an RNN, else 1.")
    batch_size: int = flag(256, "Samples in a minibatch.", at_least=2)


@dataclass(frozen=True)
class RewardConfig:
    """Rewards and discounting"""

    gamma: float = flag(0.99, "Discount per step.", at_least=0, at_most=1)
    final_gamma: float | None = flag(
        None,
        "Lengthen the horizon, 1 / (1 - gamma), evenly to this one's at --train_for_env_steps.",
        at_least=0,
        at_most=0.9999,
    )
    reward_sign: bool = flag(False, "Learn from each reward's sign alone. Scores are shown whole.")
    reward_scale: float = flag(1.0, "Multiplies rewards for learning. Scores are shown unscaled.", above=0)
    reward_clip: float = flag(
        LARGEST_FLOAT,
        "Limit on the size of a scaled reward. The default limits nothing.",
        above=0,
        at_most=LARGEST_FLOAT,
    )
    value_bootstrap: bool = flag(
        True, "A truncated episode is worth its final observation's value. False treats it as terminated."
    )

    def __post_init__(self) -> None:
        if self.final_gamma is not None and self.gamma == 1:
            raise UsageError("--final_gamma needs a finite horizon to start from. Set --gamma below 1.")


@dataclass(frozen=True)
class NoiseConfig:
    """Exploration noise"""

    noise_correlation: float = flag(
        0.0, "Correlation of a Gaussian action's noise with the last step's.", at_least=0, at_most=0.99
    )
    noise_correlation_steps: int = flag(4000, "Optimiser steps over which it falls to zero.", at_least=1)


@dataclass(frozen=True)
class OptimizerConfig:
    """Optimiser"""

    learning_rate: float = flag(1e-3, "The optimiser's step size.", at_least=0)
    lr_schedule: Literal["constant", "linear_decay", "kl_adaptive_minibatch", "kl_adaptive_epoch"] = flag(
        "constant", "linear_decay falls to zero at --train_for_env_steps. kl_adaptive_* holds the KL near a threshold."
    )
    lr_schedule_kl_threshold: float = flag(0.008, "The KL divergence that an adaptive rate aims at.", above=0)
    lr_adaptive_min: float = flag(1e-6, "The lowest adaptive rate.", above=0)
    lr_adaptive_max: float = flag(1e-2, "The highest adaptive rate.", above=0, at_most=LARGEST_FLOAT)
    adam_beta1: float = flag(0.9, "Decay of Adam's first moment.", at_least=0, at_most=0.999999)
    adam_beta2: float = flag(0.999, "Decay of Adam's second moment.", at_least=0, at_most=0.999999)
    adam_eps: float = flag(1e-6, "Added to Adam's denominator.", above=0)
    max_grad_norm: float = flag(4.0, "Limit on the gradient's norm. 0: none.", at_least=0)
    critic_warmup_env_steps: int = flag(0, "Frames at the start of a run in which only the critic learns.", at_least=0)

    @property
    def adapts_to_kl(self) -> bool:
        return self.lr_schedule.startswith("kl_adaptive")

    def __post_init__(self) -> None:
        if self.lr_adaptive_min > self.lr_adaptive_max:
            raise UsageError(
                f"--lr_adaptive_min ({self.lr_adaptive_min}) is above --lr_adaptive_max ({self.lr_adaptive_max}). "
                "Change one of them."
            )


@dataclass(frozen=True)
class PoliciesConfig:
    """Several policies, and self-play"""

    num_policies: int | None = flag(
        None,
        "Policies, each with its own learner. Default: as many as the agents need.",
        at_least=1,
        at_most=MOST_POLICIES,
    )
    policy_mapping: dict[str, Any] | None = flag(
        None, "AGENT=POLICY ..., where * matches any text and [0,1] is a choice. Default: at random.", inherit=FIXED
    )
    pbt_mix_policies_in_one_env: bool = flag(True, "Draw each agent's policy for every game. False: one for each env.")
    self_play: bool = flag(False, "Play some games against frozen past versions.")
    self_play_share: float = flag(0.5, "The share of games that are against the past.", above=0, at_most=1)
    self_play_pool: int = flag(
        8, "Past versions that are kept, spread from the first to the newest.", at_least=1, at_most=64
    )
    self_play_period_env_steps: int | None = flag(
        None, "Frames between two of them. Default: a fortieth of the budget, at most 1M.", at_least=1
    )


@dataclass(frozen=True)
class PbtConfig:
    """Population-based training"""

    with_pbt: bool = flag(False, "Replace weak policies with strong ones, and mutate their settings.")
    pbt_period_env_steps: int | None = flag(
        None, "Frames between a policy's reviews. Default: a fortieth of the budget, at most 5M.", at_least=1
    )
    pbt_start_mutation: int | None = flag(None, "Frames before its first. Default: two periods.", at_least=0)
    pbt_target_objective: str = flag(
        "true_objective", "Episode statistic to rank by. The reward stands in where an env has no true_objective."
    )
    pbt_replace_fraction: float = flag(0.3, "The share that counts as strong, and as weak.", above=0, at_most=0.5)
    pbt_replace_reward_gap: float = flag(0.1, "Least lead of the strong policy, as a share of its score.", at_least=0)
    pbt_replace_reward_gap_absolute: float = flag(0.0, "Its least lead, in points.", at_least=0)
    pbt_mutation_rate: float = flag(0.5, "The chance that each value changes at a review.", at_least=0, at_most=1)
    pbt_perturb_min: float = flag(1.2, "The smallest factor that it is multiplied or divided by.", at_least=1)
    pbt_perturb_max: float = flag(2.0, "The largest.", at_least=1)
    pbt_optimize_gamma: bool = flag(False, "Mutate the discount too.")

    def __post_init__(self) -> None:
        if self.pbt_perturb_min > self.pbt_perturb_max:
            raise UsageError(
                f"--pbt_perturb_min ({self.pbt_perturb_min}) is above --pbt_perturb_max ({self.pbt_perturb_max}). "
                "Change one of them."
            )


@dataclass(frozen=True)
class SavingConfig:
    """Checkpoints and summaries"""

    save_every_sec: float = flag(120.0, "Seconds between checkpoints.", above=0)
    keep_checkpoints: int = flag(2, "Periodic checkpoints to keep.", at_least=1)
    save_milestones_sec: float = flag(-1.0, "Seconds between checkpoints that are never deleted. 0 or less: none.")
    save_best_every_sec: float = flag(5.0, "Seconds between checks for a new best score.", above=0)
    save_best_metric: str = flag("reward", "Episode statistic that decides the best, such as is_success.")
    save_best_after: int = flag(100_000, "Frames before a best checkpoint is saved. With evaluation: 0.", at_least=0)
    stats_avg: int = flag(100, "Episodes that scores are averaged over.", at_least=1, at_most=LARGEST_INT)
    summary_every_env_steps: int | None = flag(
        None,
        "Frames between the curves' points. 0: none. Default: a hundredth of the budget, in 1 to 10 whole batches.",
        at_least=0,
    )
    experiment_summaries_interval: float | None = flag(None, "Also add a point every so many seconds.", above=0)
    summaries_use_frameskip: bool = flag(True, "Count frames in curves and budgets. False counts the agent's steps.")
    log_to_file: bool = flag(True, "Keep the log in the run's sf_log.txt.", inherit=NEVER)


@dataclass(frozen=True)
class ConsoleConfig:
    """Console"""

    quiet: bool = flag(
        False, "Print nothing but warnings and errors. The run's log file stays complete.", inherit=NEVER
    )
    progress_bar: bool = flag(False, "The same, but with a progress bar.", inherit=NEVER)

    @property
    def hides_log(self) -> bool:
        return self.quiet or self.progress_bar


@dataclass(frozen=True)
class WandbConfig:
    """Weights & Biases"""

    with_wandb: bool = flag(False, "Send the settings and the curves there too.", inherit=NEVER)
    wandb_user: str | None = flag(None, "User or team. Default: that of your login.", inherit=NEVER)
    wandb_project: str = flag("sample-forge", "Project.", inherit=NEVER)
    wandb_group: str | None = flag(None, "Group. Default: the env's name.", inherit=NEVER)
    wandb_job_type: str = flag("train", "Job type.", inherit=NEVER)
    wandb_tags: tuple[str, ...] = flag((), "Tags.", inherit=NEVER)
    wandb_dir: str = flag(".", "Folder in which its client makes a folder called wandb.", inherit=NEVER)


@dataclass(frozen=True)
class PeriodicEvaluationConfig:
    """Evaluation during and after training"""

    eval_every_env_steps: int = flag(
        0, "Frames between evaluations, which also choose the best checkpoint. 0: none.", at_least=0
    )
    eval_episodes: int = flag(10, "Episodes in each evaluation.", at_least=1, at_most=1_000_000)
    eval_env: str = flag("", "Env to evaluate on. Default: the one that is trained on.")
    eval_deterministic: bool = flag(
        False,
        "Take the most likely action instead of sampling one, wherever the agent is scored, watched or exported. "
        "It is on by default if every action is a Box.",
    )
    score_episodes: int | None = flag(
        None,
        "Episodes that the saved agent plays at the end of a run. 0: none. Default: 5 to 100, by what they cost.",
        at_least=0,
        at_most=1_000_000,
    )


@dataclass(frozen=True)
class Config:
    """A training run's settings, in sections. The last two fields hold sections that are declared elsewhere."""

    location: LocationConfig
    run: RunConfig
    wrappers: WrappersConfig
    recovery: RecoveryConfig
    layout: LayoutConfig
    cuda: CudaConfig
    model: ModelConfig
    batch: BatchConfig
    rewards: RewardConfig
    noise: NoiseConfig
    optimizer: OptimizerConfig
    policies: PoliciesConfig
    pbt: PbtConfig
    saving: SavingConfig
    console: ConsoleConfig
    wandb: WandbConfig
    evaluation: PeriodicEvaluationConfig
    algorithm_sections: tuple[Any, ...]
    env_options: Any

    @classmethod
    def build(cls, values: Mapping[str, object], algorithm_sections: Sequence[type], env_options: type) -> "Config":
        """Make a config from flat values. A flag that is not among them has its own default."""
        return cls(
            **{name: build_section(section, values) for name, section in COMMON_SECTIONS.items()},
            algorithm_sections=tuple(build_section(section, values) for section in algorithm_sections),
            env_options=build_section(env_options, values),
        )

    def section(self, kind: type[Section]) -> Section:
        """Return one of the sections that the algorithms declare."""
        return next(section for section in self.algorithm_sections if isinstance(section, kind))

    def flat(self) -> dict[str, Any]:
        """Return every flag's value by its name."""
        sections = [*(getattr(self, name) for name in COMMON_SECTIONS), *self.algorithm_sections, self.env_options]
        return {name: value for section in sections for name, value in dataclasses.asdict(section).items()}

    def with_values(self, values: Mapping[str, object]) -> "Config":
        """Return a copy in which some flags have other values."""
        algorithm_sections = [type(section) for section in self.algorithm_sections]
        return self.build({**self.flat(), **values}, algorithm_sections, type(self.env_options))


# These are the sections that every run has, by their fields in `Config`.
COMMON_SECTIONS: dict[str, Any] = {field.name: field.type for field in dataclasses.fields(Config)[:-2]}
