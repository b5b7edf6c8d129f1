"""Repeating a job on other images with its first noised values, to measure what the difference costs."""

import pytest

from fedgen.privacy import mechanism


class Replay:
    """`site` maps images to a release's tensors. `first` is its release for `data`."""

    def __init__(self, site, data):
        self._site, self._seen, real = site, [], mechanism.add_noise

        def record(total, sensitivity, multiplier, source):
            self._seen.append((total, sensitivity * multiplier, real(total, sensitivity, multiplier, source)))
            return self._seen[-1][2].clone()

        self.first = self._run(data, record)

    def on(self, images):
        """The release for these `images`, and the μ² by which they moved all the sums."""
        cost = []

        def replay(total, sensitivity, multiplier, source):
            before, deviation, released = self._seen[len(cost)]
            assert sensitivity * multiplier == deviation
            cost.append(float((total - before).norm() / deviation) ** 2)
            return released.clone()

        release = self._run(images, replay)
        assert len(cost) == len(self._seen)
        assert release.keys() == self.first.keys()
        return release, sum(cost)

    def _run(self, images, hook):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(mechanism, "add_noise", hook)
            return self._site(images)
