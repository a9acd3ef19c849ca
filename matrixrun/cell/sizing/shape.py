"""The sizes of a model that its memory depends on."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from matrixrun.core.config import ModelConfig

# The sizes that a user may state, as keys under `model`.
SIZES = ("heads", "kv_heads", "layers", "head_dim", "weights", "dtype")

_DTYPE_BYTES = {"float64": 8, "float32": 4, "float": 4, "float16": 2, "half": 2, "bfloat16": 2}
# Llama 3's vocabulary stands in for one that is not known.
_DEFAULT_VOCABULARY = 128256


class Shape(NamedTuple):
    """The sizes of a model beyond `SIZES`. A cell's config holds them as JSON, in `model.shape`."""

    hidden: int
    intermediate: int
    vocabulary: int
    max_length: int | None = None
    experts: int = 0
    active_experts: int = 0
    expert_intermediate: int = 0
    expert_share: float = 0.0  # The part of the weights that the routed experts take.
    uncounted_experts: bool = False  # Whether the config speaks of experts, but gives no number of them.
    latent: int = 0  # The width of a token in the cache of multi-head latent attention.
    recurrent: bool = False  # Whether any layer keeps a state for each sequence, as Mamba's do.
    quantized: bool = False
    # An encoder has `hidden`, `intermediate`, `layers`, `patch` (the input values of one patch), `merge` (the
    # patches that become one token) and `tile` (the tokens of an image of its fixed size, or 0).
    encoders: Sequence[Mapping[str, int]] = ()
    draft: Mapping[str, Any] | None = None  # The draft model, with the same keys as `model`.


def model_shape(model: ModelConfig) -> Shape:
    """Return the shape that was read from the model's files, or else a Llama's with the configured heads."""
    if shape := known_shape(model):
        return shape
    hidden = (model.heads or model.kv_heads or 0) * (model.head_dim or 0)
    return Shape(hidden=hidden, intermediate=4 * hidden, vocabulary=_DEFAULT_VOCABULARY)


def known_shape(model: ModelConfig) -> Shape | None:
    stored = model.raw.get("shape")
    return Shape(**stored) if stored else None


def is_dense(model: ModelConfig) -> bool:
    """Whether the model's config was read, and shows that it is no mixture of experts."""
    shape = known_shape(model)
    return shape is not None and not (shape.experts or shape.uncounted_experts)


def dtype_bytes(dtype: object) -> int | None:
    """Return the bytes of one value, or None for "auto" and unknown types."""
    return _DTYPE_BYTES.get(str(dtype).removeprefix("torch."))


def positive_int(value: object) -> int | None:
    """Return the value if it is a positive integer, else None. Engine and model configs are unchecked."""
    return value if type(value) is int and value > 0 else None
