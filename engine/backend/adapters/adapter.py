"""Trains a LoRA on every layer's Q, K and V by a diagonal CMA-ES, with separate state for each layer.

A layer's parameters are one vector: the down matrix (hidden x 3 rank), then the up matrix (rank x the
widths of Q, K and V), with Q and K in Hugging Face's order. docs/adapters.md gives the formulas.
"""

import itertools
import math
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from engine.scheduler.work import Floats

MAX_RANK = 64
MAX_POPULATION = 65_536
MIN_SIGMA, MIN_VARIANCE, MAX_VARIANCE = 1e-7, 1e-8, 1e4
_TINY = 1e-12

_versions = itertools.count(1)

Target = tuple[int, str]  # a layer, and GGUF's name for one of its matrices
# Each target has a down matrix (rank x inputs), and an up matrix (outputs x rank) that includes the scale.
Matrices = dict[Target, tuple[Floats, Floats]]
Shapes = Mapping[Target, tuple[int, int]]  # Each product has so many inputs and outputs.
Joints = dict[Target, dict[str, int]]  # Each joint product has its parts here, in order, with their outputs.


class Lora(NamedTuple):
    """A LoRA that was read from a file. Its revision is a hash, so it is the same in every engine."""

    matrices: Matrices
    revision: int


def paired(up: Floats, head: int) -> Floats:
    """Reorders each head's rows for a graph whose RoPE rotates neighbours. Hugging Face's rotates halves."""
    return up.reshape(-1, 2, head // 2, up.shape[1]).swapaxes(1, 2).reshape(up.shape)


def joints_of(shapes: Shapes, widths: Sequence[int]) -> Joints:
    """Finds the products that compute several matrices in one. `widths` are those of Q, K and V, if known."""
    joints: Joints = {}
    for (layer, name), (_, outputs) in shapes.items():
        if name == "attn_qkv" and widths:
            joints[layer, name] = dict(zip(("attn_q", "attn_k", "attn_v"), widths, strict=True))
        elif name == "attn_qkv_gate":
            gate = shapes[layer, "ssm_out"][0]
            joints[layer, name] = {"attn_qkv": outputs - gate, "attn_gate": gate}
        elif name == "ssm_beta_alpha":
            joints[layer, name] = dict.fromkeys(("ssm_beta", "ssm_alpha"), outputs // 2)
    return joints


def fused(matrices: Matrices, joints: Joints) -> Matrices:
    """Joins the parts of each joint product into one block-diagonal LoRA."""
    result = dict(matrices)
    for (layer, joint), parts in joints.items():
        widths = list(parts.values())
        found = {n: result.pop((layer, name)) for n, name in enumerate(parts) if (layer, name) in result}
        ups = [np.pad(up, ((sum(widths[:n]), sum(widths[n + 1 :])), (0, 0))) for n, (_, up) in found.items()]
        if found:
            result[layer, joint] = np.vstack([down for down, _ in found.values()]), np.hstack(ups)
    return result


class Geometry(NamedTuple):
    """The sizes of a model that an adapter has to match."""

    layers: int
    hidden: int
    widths: tuple[int, ...]  # of Q, K and V

    def size(self, rank: int) -> int:
        return rank * (3 * self.hidden + sum(self.widths))

    def split(self, vector: Floats) -> tuple[Floats, Floats]:
        """Returns the down and up matrices, as views of a layer's parameter vector."""
        rank = len(vector) // self.size(1)
        border = 3 * rank * self.hidden
        return vector[:border].reshape(self.hidden, -1), vector[border:].reshape(rank, -1)


@dataclass(frozen=True)
class AdapterSettings:
    rank: int
    alpha: float
    population_size: int
    mu_fraction: float
    initial_sigma: float

    def __post_init__(self) -> None:
        size = self.population_size
        for name, value, valid, wanted in (
            ("rank", self.rank, 1 <= self.rank <= MAX_RANK, f"from 1 to {MAX_RANK}"),
            ("alpha", self.alpha, math.isfinite(self.alpha), "finite"),
            ("the population size", size, 1 <= size <= MAX_POPULATION, f"from 1 to {MAX_POPULATION:,}"),
            ("the mu fraction", self.mu_fraction, 0 <= self.mu_fraction <= 1, "from 0 to 1"),
            ("sigma", self.initial_sigma, 0 <= self.initial_sigma < math.inf, "finite and at least 0"),
        ):
            if not valid:
                raise ValueError(f"{name} must be {wanted}, not {value}")

    def parents(self, scores: Sequence[float], seeds: Sequence[int]) -> list[int]:
        """Returns the seeds with the best scores, best first. An update moves towards their noise."""
        if not len(scores) == len(seeds) == self.population_size:
            given = f"{len(scores)} scores and {len(seeds)} seeds"
            raise ValueError(f"there are {given} for a population of {self.population_size}")
        if any(map(math.isnan, scores)):
            raise ValueError("a score is not a number")
        # Guests send the fraction in single precision. In that precision 10 x 0.7 is 7, not a little less.
        count = max(1, int(np.float32(self.population_size) * np.float32(self.mu_fraction)))
        return [seeds[index] for index in sorted(range(len(seeds)), key=lambda index: -scores[index])[:count]]


class Layer(NamedTuple):
    mean: Floats
    scale: Floats  # Each entry's noise is multiplied by this.
    sigma_path: Floats
    variance_path: Floats
    variance: Floats
    sigma: float


def _noise(seed: int, layer: int, size: int) -> Floats:
    """Returns the noise for one seed and layer. Every such pair has its own stream. Seed 0 gives zeros."""
    if not seed:
        return np.zeros(size, np.float32)
    source = np.random.SeedSequence(seed % 2**64, spawn_key=(layer,))
    return np.random.Generator(np.random.SFC64(source)).standard_normal(size, np.float32)


class AdapterWeights:
    """An adapter's state. Only the model's thread touches it."""

    def __init__(self, settings: AdapterSettings, layers: list[Layer]) -> None:
        self.settings = settings
        self.layers = layers
        self.version = next(_versions)  # No other state of any adapter has this number.

    @classmethod
    def initial(cls, geometry: Geometry, settings: AdapterSettings, seed: int) -> "AdapterWeights":
        size, bound = geometry.size(settings.rank), 1 / math.sqrt(3 * settings.rank)
        random, sigma = np.random.default_rng(seed), settings.initial_sigma
        # The layers can share these arrays, because an update makes new ones.
        zeros, ones = np.zeros(size, np.float32), np.ones(size, np.float32)
        layers = []
        for _ in range(geometry.layers):
            down, _ = geometry.split(mean := zeros.copy())
            down[:] = random.uniform(-bound, bound, down.shape)
            layers.append(Layer(mean, sigma * ones, zeros, zeros, ones, sigma))
        return cls(settings, layers)

    def snapshot(self) -> "AdapterWeights":
        """Returns a copy that gives the same passes, but lacks the optimiser's paths and variances."""
        zeros = np.zeros_like(self.layers[0].mean)
        ones = zeros + 1
        layers = [
            Layer(old.mean.copy(), old.scale.copy(), zeros, zeros, ones, old.sigma) for old in self.layers
        ]
        return AdapterWeights(self.settings, layers)

    def perturbed(self, index: int, seed: int) -> Floats:
        layer = self.layers[index]
        return layer.mean + layer.scale * _noise(seed, index, len(layer.mean))

    def evolve(self, index: int, parents: list[int], max_sigma: float) -> None:
        """Updates one layer by one generation of CMA-ES."""
        mean, scale, sigma_path, variance_path, variance, sigma = self.layers[index]
        d = len(mean)
        weights = math.log(len(parents) + 0.5) - np.log(np.arange(1, len(parents) + 1))
        weights /= weights.sum()
        mu_eff = 1 / float(weights @ weights)
        c_sigma = (mu_eff + 2) / (d + mu_eff + 5)
        c_c = (4 + mu_eff / d) / (d + 4 + 2 * mu_eff / d)
        c_1 = 2 / ((d + 1.3) ** 2 + mu_eff)
        c_mu = min(1 - c_1, 2 * (mu_eff - 2 + 1 / mu_eff) / ((d + 2) ** 2 + mu_eff))
        damping = 1 + c_sigma + 2 * max(0, math.sqrt(max(mu_eff - 1, 0) / (d + 1)) - 1)
        chi = math.sqrt(d) * (1 - 1 / (4 * d) + 1 / (21 * d * d))

        first, second = np.zeros((2, d), np.float32)  # These sum the weighted moments of the parents' noise.
        for weight, seed in zip(weights.tolist(), parents, strict=True):
            noise = _noise(seed, index, d)
            first += (weighted := weight * noise)
            second += weighted * noise

        with np.errstate(all="ignore"):  # An overflow is reported below.
            relative = scale / np.float64(sigma + _TINY)
            y = relative * first
            gain = math.sqrt(c_sigma * (2 - c_sigma) * mu_eff)
            sigma_path = (1 - c_sigma) * sigma_path + gain * y / (np.sqrt(variance) + _TINY)
            length = math.sqrt(np.square(sigma_path).sum())
            sigma = max(sigma * float(np.exp(c_sigma / damping * (length / chi - 1))), MIN_SIGMA)
            sigma = min(sigma, max_sigma) if max_sigma > 0 else sigma
            steady = length < (1.4 + 2 / (d + 1)) * chi
            variance_path = (1 - c_c) * variance_path + steady * math.sqrt(c_c * (2 - c_c) * mu_eff) * y
            variance = (
                np.float64(1 - c_1 - c_mu) * variance + c_1 * variance_path**2 + c_mu * relative**2 * second
            ).clip(MIN_VARIANCE, MAX_VARIANCE)
            parts = [mean + scale * first, sigma * np.sqrt(variance), sigma_path, variance_path, variance]
            arrays = np.array(parts, np.float32)
        if not np.isfinite(arrays).all():
            raise ArithmeticError("an adapter's update overflowed; lower its sigma")
        self.layers[index] = Layer._make([*arrays, sigma])
        self.version = next(_versions)


class Adapter:
    """An item of the adapter pool. A command sets `settings` when submitted, and `weights` when it runs."""

    def __init__(self) -> None:
        self.settings: AdapterSettings | None = None
        self.revision = 0
        self.weights: AdapterWeights | None = None

    def revise(self) -> int:
        """Names the state that a command will create. The name is random, so no other engine has it."""
        self.revision = secrets.randbits(53)
        return self.revision


@dataclass(eq=False)
class FileAdapter:
    """A LoRA file, in the form that lets a pass use it in place of an `Adapter`."""

    weights: Lora

    @property
    def revision(self) -> int:
        return self.weights.revision
