"""Templates in Keras models: weights, freezing, losses and masks."""
