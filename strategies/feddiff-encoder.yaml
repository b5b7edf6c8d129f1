# FedDiff in the features of a frozen pretrained encoder: the recipe for real images.
# The model is fetched once, and what it was trained on counts as public.
strategy: feddiff
codec:
  kind: encoder
  model: facebook/dinov2-small
