"""The private prior: a Gaussian mixture for each class, in closed form from noised sums and scatter matrices.

`measuring` is a site's half, `released` what it sends, and `estimate` the server's half. With shared noise,
`shared` adds to the first, and `total` to the last.
"""
