"""All images in one place, where the classifier is trained on them directly. A simulation's reference."""

from torch import nn

from fedgen.strategies.base import ServerWork, feature_codec
from fedgen.strategies.baselines.local import Local, Recipe, balance_logits

_FEWEST_STEPS = 1000
_LOCAL = Local(
    private=Recipe(5, 0.008, sample_rate=0.02),
    plain=Recipe(4, 0.002, fewest_steps=_FEWEST_STEPS),
    on_features=Recipe(15, 0.015, sample_rate=0.04),
    on_encoder=(Recipe(30, 0.02, sample_rate=0.2), Recipe(30, 0.005, fewest_steps=_FEWEST_STEPS)),
    alone=True,
)


def _take(work: ServerWork, model: nn.Module) -> None:
    [release] = work.releases
    model.load_state_dict(release.tensors("model."))
    balance_logits(work, model)


STRATEGY = _LOCAL.strategy(
    combine=_take, card=lambda work: {"network": work.settings.job().network}, codec=feature_codec
)
