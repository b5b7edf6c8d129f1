"""The private prior: a Gaussian mixture for each class, in closed form from noised moments.

A site measures them (`site`), and the server pools all sites' into mixtures (`pooling`). On a pretrained
encoder's features, `shared` has both halves of a simpler one.
"""
