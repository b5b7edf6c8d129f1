"""Label tables: one row for each image, as people and programs save them."""
