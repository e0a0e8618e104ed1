"""A model of what copying did to an entry, and the residual that the model leaves in each cell.

The model has a channel mix and a tone curve, a gain per frequency band for blur and sharpening, a saturation
gain and a color cast. Its noise level is measured per band, so tolerance follows the quality of the copy.
"""

import math
from functools import cached_property
from typing import NamedTuple

import cv2
import numpy as np

from qbli_faiss.geometry.array_types import FloatArray, GrayscaleImage
from qbli_faiss.verification.comparison.cells import (
    BAND_COUNT,
    CELL_SIZE,
    average_band_products,
    average_cell_products,
    decompose_bands,
    resize_to_cells,
    smooth_cells,
)
from qbli_faiss.verification.comparison.registration import Patch

MAX_CHANNEL_MIX = 1.5  # of Cb or Cr into luma; 1.8 is the blue channel alone
MIN_MIX_EFFECT = 4  # gray levels
TONE_TOLERANCE = 12  # gray levels by which shading and noise may shift a threshold
MIN_NOISE_ENERGY, MIN_RELATIVE_NOISE = 0.25, 0.004  # the error of a JPEG thumbnail
MAX_COLOR_CAST = 22  # chroma levels at white; tungsten light without white balance gives about this
_CURVE_FILTER = cv2.getGaussianKernel(41, 6).ravel()
_MIX_RIDGE = np.diag([1, 4, 4, 1e-3])
_LEVELS = np.arange(256, dtype=np.float32)


class ToneModel(NamedTuple):
    """The entry in the query's tones."""

    intensity: GrayscaleImage  # after the channel mix
    curve: FloatArray  # from `intensity` to the query's luma

    def predict_luma(self) -> FloatArray:
        """Return the expected luma of the query."""
        return np.asarray(cv2.LUT(self.intensity, self.curve), np.float32)


def mix_channels(query: Patch, entry: Patch, weights: FloatArray) -> GrayscaleImage:
    """Return the combination of the entry's channels that best predicts the query's luma."""
    if entry.chroma is None:
        return entry.luma
    chroma = entry.cell_chroma.reshape(-1, 2)
    terms = np.vstack([entry.cell_luma.ravel(), chroma.T, np.ones(weights.size, np.float32)])
    weighted = terms * weights.ravel()
    gain, *mix, _ = np.linalg.solve(
        weighted @ terms.T + _MIX_RIDGE * (weights.sum() + 1), weighted @ query.cell_luma.ravel()
    )
    coefficients = np.clip(np.divide(mix, max(gain, 0.1)), -MAX_CHANNEL_MIX, MAX_CHANNEL_MIX)
    if np.abs(chroma @ coefficients).max() <= MIN_MIX_EFFECT:
        return entry.luma
    offsets = cv2.resize(cv2.transform(entry.chroma, coefficients[None]), entry.luma.shape[::-1])
    return np.asarray(cv2.add(entry.luma, offsets, dtype=cv2.CV_8U))


def fit_tone_model(query: Patch, intensity: GrayscaleImage, weights: FloatArray) -> ToneModel:
    """Regress the query's luma on the entry's `intensity`. `weights` has one value per cell."""
    stride = 4 if weights.size > 256 else 2
    levels, samples = intensity[1::stride, 1::stride].ravel(), query.luma[1::stride, 1::stride].ravel()
    pixel_weights = weights.repeat(CELL_SIZE // stride, 0).repeat(CELL_SIZE // stride, 1).ravel()
    counts, sums = np.bincount(levels, pixel_weights, 256), np.bincount(levels, pixel_weights * samples, 256)
    total = counts.sum() + 1e-6
    centered = _LEVELS - counts @ _LEVELS / total
    line = sums.sum() / total + centered * max(float(sums @ centered / (counts @ centered**2 + total)), 0)
    # Smoothing the deviation from a line keeps a dominant level from flattening the curve around it.
    deviations, support = (
        np.convolve(values, _CURVE_FILTER, "same") for values in (sums - counts * line, counts)
    )
    curve = line + deviations / (support + 2e-5 * total)
    # Under strong glare or shadow the regression flattens the curve, so a line takes over.
    mean = sums.sum() / total
    variance = pixel_weights @ (samples - np.float32(mean)) ** 2 + total
    reliability = np.clip(3 * (counts @ (curve - mean) ** 2) / variance - 0.75, 0, 1)
    matched_line = mean + centered * min(math.sqrt(variance / (counts @ centered**2 + total)), 1)
    curve = np.clip(reliability * curve + (1 - reliability) * matched_line, 0, 255)
    return ToneModel(intensity, curve.astype(np.float32))


class Residuals:
    """The comparison of a query patch with the prediction from an entry patch.

    Band statistics have shape (band, rows, columns), and are mean squares over a cell.
    """

    def __init__(self, query: Patch, entry: Patch, weights: FloatArray) -> None:
        """Fit the model to the cells that `weights` trusts."""
        self.query, self.entry = query, entry
        valid_mask = np.asarray(cv2.bitwise_and(query.valid_mask, entry.valid_mask))
        self.valid_fraction = resize_to_cells(valid_mask, weights.shape) / np.float32(255)
        self.is_valid = self.valid_fraction > 0.3
        self.weights = weights = weights * self.valid_fraction + np.float32(1e-6)
        self.tone_model = fit_tone_model(query, mix_channels(query, entry, weights), weights)
        self._predicted = self.tone_model.predict_luma()
        self._observed = np.asarray(
            cv2.copyTo(query.luma.astype(np.float32), valid_mask, self._predicted.copy()), np.float32
        )
        self.observed_bands, self.predicted_bands = (
            decompose_bands(self._observed),
            decompose_bands(self._predicted),
        )
        self.observed_energy, covariance, energy = average_band_products(
            self.observed_bands, self.predicted_bands
        )
        robust_weights = weights / np.sqrt(self.observed_energy + energy + 4)
        gains = (robust_weights * covariance).sum((1, 2)) / ((robust_weights * energy).sum((1, 2)) + 1e-2)
        self.gains = gains.clip(0, 4)[:, None, None]
        self.covariance, self.predicted_energy = self.gains * covariance, self.gains**2 * energy
        self.residual_energy = np.maximum(
            self.observed_energy - 2 * self.covariance + self.predicted_energy, 0
        )
        self.noise_floor, self.relative_noise = self._estimate_noise()
        self.noise_energy = self.noise_floor + self.relative_noise * self.predicted_energy

    def _estimate_noise(self) -> tuple[FloatArray, FloatArray]:
        """Fit residual energy = floor + relative * predicted energy, by quantiles that ignore local edits."""
        is_used = self.is_valid if self.is_valid.any() else ~self.is_valid
        residuals, energies = self.residual_energy[:, is_used], self.predicted_energy[:, is_used]
        floors = np.sort(residuals, 1)[:, residuals.shape[1] // 3] + np.float32(MIN_NOISE_ENERGY)
        is_textured = energies > 2 * floors[:, None]
        ratios = np.sort(
            np.where(is_textured, (residuals - floors[:, None]) / (energies + 1e-3), np.float32(1e3)), 1
        )
        relative = ratios[np.arange(BAND_COUNT), is_textured.sum(1) * 2 // 5].clip(MIN_RELATIVE_NOISE, 0.5)
        return floors[:, None, None], relative[:, None, None]

    def sum_bands(self, bands: slice) -> list[FloatArray]:
        """Return the predicted energy, the observed energy and their covariance, summed over `bands`."""
        return [
            values[bands].sum(0) for values in (self.predicted_energy, self.observed_energy, self.covariance)
        ]

    def compute_inlier_weights(self) -> FloatArray:
        """Return weights near 1 for cells that fit the model, and near 0 for the others."""
        error = smooth_cells(np.asarray((self.residual_energy[1:] / self.noise_energy[1:]).mean(0)))
        offset = resize_to_cells(np.abs(self._observed - self._predicted), error.shape)
        return np.asarray(1 / (1 + (error / 5) ** 2 + (offset / (4 * offset.mean() + 4)) ** 4), np.float32)

    @cached_property
    def color_model(self) -> ColorModel:
        """The fit of the query's chroma."""
        return fit_color_model(self.query, self.entry, self.weights)

    def compute_separation(self, other: Residuals) -> FloatArray:
        """Return the band energies of the difference between this prediction and that from another entry."""
        cross = (
            average_band_products(self.predicted_bands, other.predicted_bands)[1] * self.gains * other.gains
        )
        return np.asarray(np.maximum(self.predicted_energy - 2 * cross + other.predicted_energy, 0))

    def compute_features(self) -> tuple[FloatArray, FloatArray]:
        """Return the inputs of the difference detector: per cell, of shape (n, rows, columns), and global."""
        shape, color = self.is_valid.shape, self.color_model
        observed, intensity = (
            cv2.resize(image, None, fx=0.5, fy=0.5) for image in (self._observed, self.tone_model.intensity)
        )
        # Shifts of one pixel and of `TONE_TOLERANCE` levels explain most errors of a binarization.
        curve = self.tone_model.curve
        lower = cv2.LUT(
            cv2.erode(intensity, _NEIGHBORHOOD), curve[np.maximum(np.arange(256) - TONE_TOLERANCE, 0)]
        )
        upper = cv2.LUT(
            cv2.dilate(intensity, _NEIGHBORHOOD), curve[np.minimum(np.arange(256) + TONE_TOLERANCE, 255)]
        )
        too_bright, _, too_dark = average_cell_products(
            np.maximum(observed - upper, 0), np.maximum(lower - observed, 0), CELL_SIZE // 2
        )
        observed_mean, predicted_mean = (
            resize_to_cells(observed, shape),
            resize_to_cells(self._predicted, shape),
        )
        local_residual = self.observed_energy - np.maximum(self.covariance, 0) ** 2 / (
            self.predicted_energy + 0.1
        )
        energies = np.concatenate(
            [
                self.residual_energy,
                self.predicted_energy,
                self.observed_energy,
                np.maximum(local_residual, 0),
                self.noise_energy,
                np.stack(
                    [
                        too_bright,
                        too_dark,
                        resize_to_cells(upper - lower, shape) ** 2,
                        (observed_mean - predicted_mean) ** 2,
                    ]
                ),
                color.energies,
            ]
        )
        smoothed = smooth_cells(
            np.ascontiguousarray(energies[_SMOOTHED_ENERGIES].transpose(1, 2, 0))
        ).transpose(2, 0, 1)
        cell_features = np.concatenate(
            [
                np.log(np.concatenate([energies, smoothed]) + np.float32(0.25)),
                np.stack(
                    [
                        observed_mean / 64,
                        predicted_mean / 64,
                        self.valid_fraction,
                        smooth_cells(self.valid_fraction),
                    ]
                ),
            ]
        )
        valid_weights = self.valid_fraction.ravel() / (self.valid_fraction.sum() + np.float32(1e-3))
        means = cell_features[: len(energies)].reshape(len(energies), -1) @ valid_weights
        saturated_fraction = np.mean((self.query.luma[::4, ::4] < 12) | (self.query.luma[::4, ::4] > 243))
        global_features = np.concatenate(
            [
                means,
                self.gains.ravel(),
                np.log(self.noise_floor.ravel()),
                np.log(self.relative_noise.ravel()),
                color.parameters,
                [
                    saturated_fraction,
                    np.log(np.abs(curve[8:] - curve[:-8]).max() + 1),
                    np.log(self.is_valid.size),
                ],
            ],
            dtype=np.float32,
        )
        return cell_features, global_features


_NEIGHBORHOOD = np.ones((3, 3), np.uint8)
_SMOOTHED_ENERGIES = [0, 1, 2, 3, 5, 6, 9, 10, 13, 14, 20, 21, 24]


class ColorModel(NamedTuple):
    """The entry's chroma after a saturation gain and a color cast."""

    predicted: FloatArray  # shape (rows, columns, 2)
    energies: FloatArray  # per cell: the residual, the query, the entry, and their plain difference
    parameters: FloatArray


def fit_color_model(query: Patch, entry: Patch, weights: FloatArray) -> ColorModel:
    """Fit the query's chroma. The result is all zeros unless both patches have chroma."""
    if query.chroma is None or entry.chroma is None:
        return ColorModel(
            np.zeros((*weights.shape, 2), np.float32),
            np.zeros((4, *weights.shape), np.float32),
            np.zeros(7, np.float32),
        )
    # As complex numbers, a gain and a hue rotation are one factor.
    observed, reference = (
        chroma.view(np.complex64).ravel() for chroma in (query.cell_chroma, entry.cell_chroma)
    )
    brightness = query.cell_luma.ravel() / 255
    terms = np.stack([reference, 0.25 + 0.75 * brightness])
    cell_weights = weights.ravel()
    for _ in range(2):
        weighted = terms.conj() * cell_weights
        prior = cell_weights.sum() * np.array([2, 0.01])  # toward an unchanged saturation and no cast
        factor, cast = np.linalg.solve(
            weighted @ terms.T + np.diag(prior), weighted @ observed + prior * (1, 0)
        )
        saturation = float(np.clip(factor.real, 0, 2))
        remainder = observed - saturation * reference
        cast = weighted[1] @ remainder / (weighted[1] @ terms[1] + prior[1])
        predicted = saturation * reference + cast * min(1, MAX_COLOR_CAST / (abs(cast) + 1e-6)) * terms[1]
        residual = np.abs(observed - predicted) ** 2
        cell_weights = weights.ravel() / (1 + residual / (2 * residual.mean() + 2))
    energies = np.stack(
        [residual, np.abs(observed) ** 2, np.abs(reference) ** 2, np.abs(observed - reference) ** 2]
    )
    rms = np.sqrt(energies @ weights.ravel() / weights.sum())
    parameters = [factor.real, abs(factor.imag), np.log1p(abs(cast)), *np.log1p(rms)]
    predicted = predicted.astype(np.complex64).view(np.float32).reshape(*weights.shape, 2)
    return ColorModel(
        predicted, energies.reshape(4, *weights.shape).astype(np.float32), np.array(parameters, np.float32)
    )
