# The mean of the logits of the sites' own classifiers.
strategy: ensemble
