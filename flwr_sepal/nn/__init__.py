"""Any model as a classifier: weights, outputs, BatchNorm, images, and many models at once."""
