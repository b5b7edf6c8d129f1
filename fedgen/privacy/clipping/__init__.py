"""Per-record gradient clipping. `gradients` is the way in; the other modules make it fast."""
