# DENSE (Zhang et al., NeurIPS 2022), sized for CPUs.
strategy: dense
classifier.kind: cnn
