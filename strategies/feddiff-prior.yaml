# A control: the private prior alone, with the budget that the networks would have had.
strategy: feddiff
denoiser:
  kind: none
