"""The choices that define a network."""

from dataclasses import dataclass, field

from mufacet._checks import check_count, check_weight

MAX_LATENT = 512
MAX_HIDDEN = 4_096


@dataclass(frozen=True)
class NetworkOptions:
    """The sizes and weights described in :class:`mufacet.SCMCS`."""

    n_latent: int = 40
    n_hidden: int = 64
    count_encoders: bool = True
    attention: bool = True
    discriminator_weight: float = 1.0
    contrastive_weight: float = 0.01
    count_likelihoods: bool = True
    individual_weights: dict[str, float] = field(default_factory=dict)
    likelihood_weights: dict[str, float] = field(default_factory=dict)
    modality_weights: dict[str, float] | None = None

    def __post_init__(self) -> None:
        check_count("n_latent", self.n_latent, 2, MAX_LATENT)
        check_count("n_hidden", self.n_hidden, 1, MAX_HIDDEN)
        check_weight("discriminator_weight", self.discriminator_weight)
        check_weight("contrastive_weight", self.contrastive_weight)
