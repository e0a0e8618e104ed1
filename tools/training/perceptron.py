"""A multilayer perceptron in NumPy, whose caller supplies the gradient of the loss."""

from itertools import pairwise

import numpy as np


class Perceptron:
    """ReLU layers, trained by AdamW."""

    def __init__(self, layer_sizes, seed=0):
        rng = np.random.default_rng(seed)
        self.weights = [np.float32(rng.normal(0, (2 / n) ** 0.5, (n, m))) for n, m in pairwise(layer_sizes)]
        self.biases = [np.zeros(size, np.float32) for size in layer_sizes[1:]]
        self._moments = [np.zeros((2, *array.shape), np.float32) for array in self.weights + self.biases]
        self._step_count = 0

    def compute_activations(self, inputs):
        """Return the input of each layer, followed by the output logits."""
        activations = [inputs]
        for index, (weights, biases) in enumerate(zip(self.weights, self.biases, strict=True), 1):
            values = activations[-1] @ weights + biases
            activations.append(values if index == len(self.weights) else np.maximum(values, 0, out=values))
        return activations

    def train_step(self, inputs, labels, loss_weights, learning_rate, weight_decay=0.05):
        """Take one step on the weighted logistic loss. `labels` and `loss_weights` have the logits' shape."""
        *activations, logits = self.compute_activations(inputs)
        error = np.float32((0.5 + 0.5 * np.tanh(logits / 2) - labels) * loss_weights / len(inputs))
        weight_gradients, bias_gradients = [], []
        for weights, activation in zip(self.weights[::-1], activations[::-1], strict=True):
            weight_gradients.insert(0, activation.T @ error)
            bias_gradients.insert(0, error.sum(0))
            error = error @ weights.T * (activation > 0)
        self._step_count += 1
        correction = (1 - 0.99**self._step_count) ** 0.5 / (1 - 0.9**self._step_count)
        for array, gradient, (mean, variance) in zip(
            self.weights + self.biases, weight_gradients + bias_gradients, self._moments, strict=True
        ):
            mean += 0.1 * (gradient - mean)
            variance += 0.01 * (gradient**2 - variance)
            array -= learning_rate * (correction * mean / (np.sqrt(variance) + 1e-8) + weight_decay * array)

    def absorb_standardization(self, mean, deviation):
        """Change the first layer to take raw inputs, after training on (input - mean) / deviation."""
        self.weights[0] /= deviation[:, None]
        self.biases[0] -= mean @ self.weights[0]


def merge_networks(networks):
    """Return the arrays of one network with one hidden layer that outputs the mean logits of `networks`."""
    return {
        "hidden": np.hstack([network.weights[0] for network in networks]),
        "hidden_bias": np.concatenate([network.biases[0] for network in networks]),
        "output": np.vstack([network.weights[1] for network in networks]) / len(networks),
        "output_bias": np.mean([network.biases[1] for network in networks], 0),
    }
