"""The options for text generation."""

import math
import numbers
import random
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, Self

from tf_nlm.common.validation import check_option_names

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

MAX_NEW_TOKENS = 10_000
MAX_BEAMS = 1024
SAMPLING_OPTIONS = ("temperature", "top_k", "top_p")
INTEGER_OPTIONS = ("max_new_tokens", "top_k", "seed", "num_beams")


@dataclass(frozen=True)
class GenerationConfig:
    """Greedy unless `temperature`, `top_k` or `top_p` asks for sampling, or `num_beams` > 1.

    Attributes:
        max_new_tokens: The maximum number of tokens to generate.
        temperature: Divides the logits before sampling; 0 is greedy.
        top_k: Restricts sampling to the `top_k` most probable tokens.
        top_p: Restricts sampling to the smallest set of tokens with this total probability.
        seed: The random seed for sampling.
        num_beams: The number of hypotheses that beam search keeps.
        length_penalty: Beams are ranked by `log_probability / new_token_count ** length_penalty`.
        repetition_penalty: Above 1, lowers the logits of tokens that already occur in the prompt
            or the continuation (Keskar et al. 2019).
        skip_unknown: Whether the unknown token is suppressed.

    Raises:
        ValueError: If an option is out of range, or beam search is combined with sampling.
    """

    max_new_tokens: int = 20
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None
    num_beams: int = 1
    length_penalty: float = 1.0
    skip_unknown: bool = True
    repetition_penalty: float = 1.0

    def __post_init__(self) -> None:
        ranges = {
            "max_new_tokens": (0, MAX_NEW_TOKENS),
            "temperature": (0, 1e6),
            "top_k": (1, math.inf),
            "top_p": (0, 1),
            "seed": (0, math.inf),
            "num_beams": (1, MAX_BEAMS),
            "length_penalty": (-10, 10),
            "repetition_penalty": (1e-3, 1e3),
        }
        for name, (low, high) in ranges.items():
            value = getattr(self, name)
            if value is not None and not low <= value <= high:
                raise ValueError(f"{name} must lie in [{low}, {high}], not {value}")
            if name in INTEGER_OPTIONS and not isinstance(value, numbers.Integral | None):
                raise ValueError(f"`{name}` must be an integer. Received: {name}={value!r}")
        if self.is_sampling and self.num_beams > 1:
            raise ValueError(
                "num_beams cannot be combined with temperature, top_k or top_p. "
                f"Received: num_beams={self.num_beams}"
            )

    @classmethod
    def from_options(
        cls, options: Mapping[str, Any], defaults: Mapping[str, Any] | None = None
    ) -> Self:
        """Returns the config for a caller's `options`, on top of a checkpoint's `defaults`.

        An option that is `None` counts as absent. Sampling options override a default beam
        search, and `num_beams` overrides default sampling options.

        Raises:
            ValueError: If an option is unknown or out of range.
        """
        merged = dict(defaults or {})
        check_option_names("generation option", [*options, *merged], [x.name for x in fields(cls)])
        options = {name: value for name, value in options.items() if value is not None}
        if options.keys() & SAMPLING_OPTIONS:
            merged.pop("num_beams", None)
        if "num_beams" in options:
            merged = {name: x for name, x in merged.items() if name not in SAMPLING_OPTIONS}
        return cls(**merged | options)

    @property
    def has_repetition_penalty(self) -> bool:
        """Whether `repetition_penalty` changes any logit."""
        return self.repetition_penalty != 1

    @property
    def is_sampling(self) -> bool:
        """Whether tokens are sampled."""
        has_sampling_option = (self.temperature, self.top_k, self.top_p) != (None, None, None)
        return has_sampling_option and self.temperature != 0

    def get_suppressed_ids(self, unknown_id: int | None) -> list[int]:
        """Returns `[unknown_id]` if that token must not be generated, and otherwise `[]`."""
        return [unknown_id] if self.skip_unknown and unknown_id is not None else []

    def sample_uniform(self, prompts: int) -> "NDArray[np.float32]":
        """Returns uniform samples `[prompts, max_new_tokens]`, with no columns unless sampling."""
        import numpy as np

        # `keras.utils.set_random_seed` seeds Python's global generator.
        seed = random.getrandbits(64) if self.seed is None else self.seed
        shape = (prompts, self.max_new_tokens if self.is_sampling else 0)
        return np.random.default_rng(seed).random(shape, np.float32)

    def get_numeric_options(self) -> dict[str, Any]:
        """Returns the active options that a traced function takes as scalar tensors."""
        import numpy as np

        values: dict[str, Any] = {"max_new_tokens": np.int32(self.max_new_tokens)}
        if self.num_beams > 1:
            values["length_penalty"] = np.float32(self.length_penalty)
        if self.has_repetition_penalty:
            values["repetition_penalty"] = np.float32(self.repetition_penalty)
        if self.is_sampling:
            # A temperature that rounds to 0 would divide the maximum logit, 0, by 0.
            values["temperature"] = np.float32(max(self.temperature or 1.0, 1e-30))
            if self.top_k is not None:
                values["top_k"] = np.int32(min(self.top_k, 2**31 - 1))
            if self.top_p is not None:
                values["top_p"] = np.float32(self.top_p)
        return values

    def get_trace_key(self) -> Hashable:
        """Returns what a trace depends on, given that the numeric options are tensors."""
        return self.num_beams, self.skip_unknown, tuple(self.get_numeric_options())

    def replace_numeric_options(self, *tensors: Any) -> "GenerationConfig":
        """Returns a config in which `tensors` replace the values of `get_numeric_options`."""
        values = dict(zip(self.get_numeric_options(), tensors, strict=True))
        return _SymbolicConfig(num_beams=self.num_beams, skip_unknown=self.skip_unknown, **values)


class _SymbolicConfig(GenerationConfig):
    """A config whose numeric options are tensors, which cannot be compared while tracing."""

    def __post_init__(self) -> None:
        """The values were validated as numbers."""

    @property
    def has_repetition_penalty(self) -> bool:
        return not isinstance(self.repetition_penalty, float)

    @property
    def is_sampling(self) -> bool:
        return self.temperature is not None
