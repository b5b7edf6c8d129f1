# docs/results.md says what the data sets are. The stored pictures are capped, as no score reads them.
title: Each site alone, federated and adapted
base: {report.site_scores: true, sampling.pictures: 100}
cases:
  Office-Caltech:
    codec.kind: encoder
    data.sites: [runs/data/amazon.zip, runs/data/caltech.zip, runs/data/dslr.zip, runs/data/webcam.zip]
  Blood cells, even: &blood {codec.kind: encoder, data.source: runs/data/blood-cells.zip, partition.scheme: even}
  Blood cells, α=0.1: {<<: *blood, partition.scheme: by_client, partition.alpha: 0.1}
  Brain MRI: {codec.kind: encoder, data.source: runs/data/brain-mri.zip, partition.scheme: even, partition.clients: 3}
  Fashion-MNIST, α=0.1: {data.source: fashion-mnist, partition.alpha: 0.1}
grid: {privacy.epsilon: [10, 1]}
seeds: [0, 1, 2]
