"""How close synthetic images are to real ones, in the features of a pretrained encoder. Not private."""

from fedgen.quality.distances import coverage, frechet_distance
from fedgen.quality.encoders import Encoder, load_encoder
from fedgen.quality.scores import Scores, sample_quality

__all__ = ["Encoder", "Scores", "coverage", "frechet_distance", "load_encoder", "sample_quality"]
