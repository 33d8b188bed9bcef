"""The structs of `csrc/structs.h`, and the checks that an array passes before C gets a pointer to it."""

import ctypes
from collections.abc import Iterable
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

TILE, WIDEST_VECTOR = 64, 16
ACTIVATIONS = (None, "relu", "elu", "tanh", "normalized_relu")
STATISTICS = (
    *("loss", "policy_loss", "value_loss", "exploration_loss", "kl_loss", "entropy", "value", "value_delta"),
    *("kl_divergence", "ratio_mean", "fraction_clipped", "grad_norm"),
)


class Pointer(ctypes.c_void_p):
    """The address of some memory, which it keeps alive."""

    owner: object


class Struct(ctypes.Structure):
    """A C struct that keeps alive whatever its fields point to."""

    def __setattr__(self, name: str, value: object) -> None:
        getattr(type(self), name)  # ctypes would take a misspelt field in silence
        super().__setattr__(name, value)
        vars(self)[f"_{name}"] = value


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Rows(Struct):
    _fields_ = (("data", Pointer), *_fields(ctypes.c_int64, "stride width is_bytes"))


class Normalizer(Struct):
    _fields_ = (
        *_fields(Pointer, "running_mean running_var count scale shift"),
        ("running", ctypes.c_int64),
        *_fields(ctypes.c_double, "offset divisor"),
    )


class Layer(Struct):
    _fields_ = (
        *_fields(Pointer, "weight bias"),
        *_fields(ctypes.c_int64, "input inputs output outputs activation gradient"),
    )


class Part(Struct):
    _fields_ = _fields(ctypes.c_int64, "size continuous first log_stddevs")


class Network(Struct):
    _fields_ = (
        *_fields(Pointer, "normalizers layers parts features actions mask"),
        *_fields(ctypes.c_int64, "field_count layer_count part_count feature_count observed value_layers value"),
    )


class Trajectories(Struct):
    _fields_ = (
        ("obs", Pointer),
        *_fields(Rows, "mask actions action_parameters"),
        *_fields(Pointer, "values rewards policy_versions terminated truncated valid"),
        *_fields(ctypes.c_int64, "steps width"),
    )


class Parameter(Struct):
    _fields_ = (*_fields(Pointer, "values exp_avg exp_avg_sq step"), *_fields(ctypes.c_int64, "size gradient"))


class Settings(Struct):
    _fields_ = _fields(
        ctypes.c_double,
        """gamma gae_lambda reward_sign reward_scale reward_clip value_bootstrap advantage_floor
        ppo_clip_ratio ppo_clip_value value_loss_coeff exploration_loss_coeff kl_loss_coeff
        learning_rate lr_schedule_kl_threshold lr_adaptive_min lr_adaptive_max
        adam_beta1 adam_beta2 adam_eps max_grad_norm recompute_values""",
    )


class Trainable(Struct):
    _fields_ = (
        *(("network", Network), ("settings", Settings)),
        *_fields(Pointer, "parameters gradient transposed feature_gradients"),
        *_fields(ctypes.c_int64, "parameter_count gradient_size"),
    )


class Learner(Struct):
    _fields_ = (
        *(("model", Trainable), ("returns_normalizer", Normalizer), ("rows", Trajectories)),
        *_fields(Pointer, "final_obs final_samples bonuses values next_values advantages returns old_parameters sums"),
        *_fields(ctypes.c_int64, "final_count batch_size minibatches adaptation_period"),
        ("divergence_sum", ctypes.c_double),
    )


class SoftLearner(Struct):
    _fields_ = (
        *_fields(Trainable, "actor critics temperature"),
        ("target_critics", Network),
        *_fields(Pointer, "target_parameters obs next_obs"),
        *_fields(Rows, "actions noise next_noise"),
        *_fields(Pointer, "rewards discounts"),
        *_fields(ctypes.c_int64, "batch_size policy_delay"),
        *_fields(ctypes.c_double, "target_entropy target_rate"),
    )


SIZE_OF_STRUCTS = sum(map(ctypes.sizeof, (Learner, SoftLearner, Layer, Part, Parameter)))


def pointer_to(values: np.ndarray | Tensor, shape: tuple[int, ...], dtype: npt.DTypeLike = np.float32) -> Pointer:
    """Point to a contiguous array, which must have this shape and dtype."""
    array = as_array(values)
    _require(array.shape == shape and array.dtype == dtype and array.flags.carray, array, shape)
    return _pointer(array.ctypes.data, array)


def rows_of(values: np.ndarray | Tensor, shape: tuple[int, ...], dtype: npt.DTypeLike = np.float32) -> Rows:
    """Describe an array of floats or bytes, [..., width], as [samples, width]. There may be gaps between samples."""
    array = as_array(values)
    has_a_c_type = array.dtype == np.float32 or array.itemsize == 1
    _require(array.shape == shape and array.dtype == dtype and has_a_c_type and array.flags.behaved, array, shape)
    flat = array.reshape(-1, shape[-1])
    is_dense = shape[-1] == 1 or flat.strides[1] == array.itemsize
    _require(not array.size or (is_dense and np.may_share_memory(flat, array)), array, shape)  # so not a copy
    return Rows(_pointer(flat.ctypes.data, flat), flat.strides[0], shape[-1], array.itemsize == 1)


def array_of(structs: Iterable[Struct | Pointer]) -> Pointer:
    """Copy one or more structs or pointers of a type into a C array."""
    kept: list[Any] = list(structs)
    array = (type(kept[0]) * len(kept))(*kept)
    return _pointer(ctypes.addressof(array), (array, kept))


def working_memory(*shape: int, dtype: torch.dtype = torch.float32) -> Pointer:
    zeros = torch.zeros(shape, dtype=dtype)  # PyTorch aligns it to the cache's lines, and NumPy would not
    return _pointer(zeros.data_ptr(), zeros)


def as_array(values: np.ndarray | Tensor) -> np.ndarray:
    """View a CPU tensor's memory as an array. It raises for any other tensor."""
    return values if isinstance(values, np.ndarray) else (values.detach() if values.requires_grad else values).numpy()


def _pointer(address: int, owner: object) -> Pointer:
    pointer = Pointer(address)
    pointer.owner = owner
    return pointer


def _require(fits: bool, array: np.ndarray, shape: tuple[int, ...]) -> None:
    if not fits:
        raise ValueError(
            f"The native path cannot use a {array.dtype} array of shape {array.shape} and strides {array.strides} "
            f"where it expects shape {shape}. --native=False does without it."
        )
