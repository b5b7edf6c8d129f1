"""FedDiff (Mendieta, Sun and Chen, arXiv 2405.01494).

Each site trains a class-conditioned diffusion model under differential privacy and sends it once,
with its noised class counts and mean Fourier magnitudes (`site`). The server samples every model in
proportion to those counts, drops the samples whose magnitudes stray most (`server`), and trains the
classifier on the rest.
"""

from fedgen.strategies.base import Strategy
from fedgen.strategies.feddiff import budget, model, server, site

STRATEGY = Strategy(
    plan=budget.plan,
    workload=model.workload,
    site=site.train_generator,
    shapes=model.shapes,
    synthesise=server.synthesise,
    variant=model.variant,
)
