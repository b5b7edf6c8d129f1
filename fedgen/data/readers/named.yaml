# The data sets that fedgen knows by name. See `Remote` in named.py for `files`.
demo:
  classes: &clothes [T-shirt/top, Trouser, Pullover, Dress, Coat, Sandal, Shirt, Sneaker, Bag, Ankle boot]
  files: []
fashion-mnist:
  classes: *clothes
  files:
    - url: http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/train-images-idx3-ubyte.gz
      checksum: sha256:3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84
      installed: /usr/share/datasets/fashion-mnist/train-images-idx3-ubyte.gz
      unpacked: sha256:c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888
    - url: http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/train-labels-idx1-ubyte.gz
      checksum: sha256:a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845
      installed: /usr/share/datasets/fashion-mnist/train-labels-idx1-ubyte.gz
      unpacked: sha256:bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9
    - url: http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/t10k-images-idx3-ubyte.gz
      checksum: sha256:346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073
      installed: /usr/share/datasets/fashion-mnist/t10k-images-idx3-ubyte.gz
      unpacked: sha256:5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b
    - url: http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/t10k-labels-idx1-ubyte.gz
      checksum: sha256:67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5
      installed: /usr/share/datasets/fashion-mnist/t10k-labels-idx1-ubyte.gz
      unpacked: sha256:0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34
mnist:
  classes: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
  files:
    - url: https://ossci-datasets.s3.amazonaws.com/mnist/train-images-idx3-ubyte.gz
      checksum: sha256:440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609
    - url: https://ossci-datasets.s3.amazonaws.com/mnist/train-labels-idx1-ubyte.gz
      checksum: sha256:3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c
    - url: https://ossci-datasets.s3.amazonaws.com/mnist/t10k-images-idx3-ubyte.gz
      checksum: sha256:8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6
    - url: https://ossci-datasets.s3.amazonaws.com/mnist/t10k-labels-idx1-ubyte.gz
      checksum: sha256:f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6
cifar10:
  classes: [airplane, automobile, bird, cat, deer, dog, frog, horse, ship, truck]
  files:
    - url: https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz
      checksum: sha256:c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd
pathmnist:
  classes: [adipose, background, debris, lymphocytes, mucus, smooth muscle, normal colon mucosa,
    cancer-associated stroma, colorectal adenocarcinoma epithelium]
  files:
    - url: https://zenodo.org/records/10519652/files/pathmnist.npz?download=1
      checksum: md5:a8b06965200029087d5bd730944a56c1
