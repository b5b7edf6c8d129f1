#   python experiments/people.py runs/data
title: People as the unit against records, for 6,000 people at ten sites
base: {data.group: person, sampling.pictures: 100}
cases:
  1 image: {data.source: runs/data/people-1.npz}
  5 images: {data.source: runs/data/people-5.npz}
  20 images: {data.source: runs/data/people-20.npz}
grid: {privacy.epsilon: [10, 1], privacy.unit: [group, record]}
seeds: [0, 1, 2]
