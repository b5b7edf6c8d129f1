"""`fedgen run`: divide one data set among simulated sites, and run the Flower apps over a grid."""
