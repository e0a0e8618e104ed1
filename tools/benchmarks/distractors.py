"""Synthesize any number of images from a few thousand real ones, to fill a large collection.

Each covers 90% to 106% of each side of a real image, with a smooth random warp and a random gamma. Half are
mirrored, 40% are blended with a second image at a weight of up to 24%, and 45% get a border.
"""

from functools import partial
from tempfile import TemporaryDirectory, TemporaryFile

import cv2
import numpy as np

from qbli_faiss import Collection, Item
from qbli_faiss.imaging import decode
from tools.benchmarks.measurement import measure_seconds
from tools.benchmarks.query_sets import list_image_paths

IMAGE_SIZE = 256
TIMED_BATCH_SIZE = 8192
BUCKET_COUNT = 100_000  # Distinct values of the metadata field `bucket`, which filters are timed on.
IDENTITY_GRID = np.stack(np.meshgrid(*[(np.arange(32) + 0.5) / 32] * 2), -1).astype(np.float32)


class DistractorGenerator:
    """Generates each distractor deterministically from the seed and its index."""

    def __init__(self, image_directory, seed=1):
        cv2.setNumThreads(1)
        self.source_paths, self._seed = list_image_paths(image_directory), seed
        # File-backed, so that the sources do not count as anonymous memory.
        with TemporaryFile() as file:
            images = np.memmap(file, np.uint8, shape=(len(self.source_paths), IMAGE_SIZE, IMAGE_SIZE))
        for image, path in zip(images, self.source_paths, strict=True):
            image[:] = next(decode(path)).grey(IMAGE_SIZE, IMAGE_SIZE)
        self._source_images = np.asarray(images)

    def generate_items(self, start, stop):
        """Yield an `Item` for each index in `range(start, stop)`. Its image is rendered on demand."""
        for index in range(start, stop):
            metadata = {"bucket": index % BUCKET_COUNT}
            yield Item(f"distractor/{index:07}", partial(self._render_image, index), metadata)

    def measure_add_rates(self, collection, start, stop):
        """Add the same distractors to an empty collection and to `collection`.

        The batches alternate between the two, because the speed of a shared machine drifts.

        Returns:
            Images per second into the empty collection, and into `collection`.
        """
        with (
            TemporaryDirectory(dir=collection.path.parent) as directory,
            Collection.create(
                directory,
                methods=collection.settings.methods,
                drop_methods=collection.settings.dropped_methods,
            ) as empty_collection,
        ):
            batch_seconds = [
                [
                    measure_seconds(
                        target.add_many, self.generate_items(offset, min(offset + TIMED_BATCH_SIZE, stop))
                    )
                    for target in (empty_collection, collection)
                ]
                for offset in range(start, stop, TIMED_BATCH_SIZE)
            ]
        return (stop - start) / np.sum(batch_seconds, 0)

    def _render_image(self, index):
        rng, source_count = np.random.default_rng([self._seed, index]), len(self.source_paths)
        width, height, left, top, mirror, blend, gamma = rng.random(7).tolist()
        scale = np.float32([1.06 - 0.16 * width, 1.06 - 0.16 * height])
        displacement = cv2.resize(
            rng.normal(0, 0.018, (4, 4, 2)).astype(np.float32), (32, 32), interpolation=cv2.INTER_CUBIC
        )
        grid = ((IDENTITY_GRID + displacement) * scale + (1 - scale) * np.float32([left, top])) * IMAGE_SIZE
        grid = cv2.resize(grid[:, ::-1] if mirror < 0.5 else grid, (IMAGE_SIZE, IMAGE_SIZE))
        source = self._source_images[index % source_count]
        if (blend_weight := 0.6 * (blend - 0.6)) > 0:
            overlay = self._source_images[(index * 7919 + index // source_count + 1) % source_count]
            source = cv2.addWeighted(source, 1 - blend_weight, overlay, blend_weight, 0)
        image = cv2.remap(source, grid, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
        if rng.random() < 0.45:
            left, top, right, bottom = rng.integers(3, 45, 4).tolist()
            image = cv2.resize(image, (IMAGE_SIZE - left - right, IMAGE_SIZE - top - bottom))
            intensity = int(rng.integers(256))
            image = cv2.copyMakeBorder(image, top, bottom, left, right, cv2.BORDER_CONSTANT, value=intensity)
        return cv2.LUT(image, (255 * np.linspace(0, 1, 256) ** (0.7 + 0.7 * gamma)).astype(np.uint8))
