"""How close synthetic images are to real ones, in the features of a pretrained encoder. Not private."""
