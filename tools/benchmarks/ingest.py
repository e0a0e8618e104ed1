"""Time signature extraction and adding against the baselines, in one run."""

import warnings
from pathlib import Path
from tempfile import TemporaryDirectory

import imagehash
import numpy as np
import pdqhash
from PIL import Image

from qbli_faiss import Collection, signatures
from qbli_faiss.imaging import decode
from tools.arguments import create_parser
from tools.benchmarks.baselines import HASH_IMAGE_SIZE, SiftIndex, compute_reference_signatures, load_image
from tools.benchmarks.measurement import Targets, measure_seconds, pin_to_cores
from tools.benchmarks.query_sets import list_image_paths


def measure_add_ms(paths, worker_count, **settings):
    """Return the milliseconds per image of adding `paths` to a new collection, with one core per worker."""
    with (
        TemporaryDirectory() as directory,
        pin_to_cores(worker_count),
        Collection.create(directory, **settings) as collection,
    ):
        elapsed_seconds = measure_seconds(collection.add_many, paths, workers=worker_count)
        assert len(collection) >= len(paths), f"added only {len(collection)} of {len(paths)} images"
        return 1000 * elapsed_seconds / len(paths)


def measure_mean_ms(function, inputs):
    """Return the mean milliseconds of `function` over `inputs`, on one core."""
    with pin_to_cores(1):
        return 1000 * measure_seconds(lambda: [function(value) for value in inputs]) / len(inputs)


def write_large_jpegs(source_paths, output_directory, image_count=24):
    """Write 12-megapixel JPEGs and return their paths. They are mosaics, to have detail at full size."""
    rng = np.random.default_rng(0)
    for image_index in range(image_count):
        mosaic = Image.new("RGB", (4000, 3000))
        for tile_index in range(100):
            tile = load_image(source_paths[rng.integers(len(source_paths))]).resize((400, 300))
            mosaic.paste(tile, (tile_index % 10 * 400, tile_index // 10 * 300))
        mosaic.save(output_directory / f"{image_index}.jpg", quality=90)
    return list_image_paths(output_directory)


def main():
    """Run the benchmark."""
    parser = create_parser(__doc__)
    parser.add_argument("image_directory", type=Path)
    paths = list_image_paths(parser.parse_args().image_directory)
    warnings.filterwarnings("ignore", "Level value")
    grayscale_images = [next(decode(path)).grey(256, 256) for path in paths[:: max(1, len(paths) // 100)]]
    measure_add_ms(paths[:20], 1)  # Compiles and loads the kernels.
    mean_ms = {
        "PyWavelets loop": measure_mean_ms(compute_reference_signatures, grayscale_images),
        "signatures": measure_mean_ms(signatures, grayscale_images * 10),
        "add, one core": measure_add_ms(paths, 1),
        "add, two cores": measure_add_ms(paths, 2),
        "sift": measure_mean_ms(SiftIndex, [paths]) / len(paths),
    }
    with TemporaryDirectory() as directory:
        large_paths = write_large_jpegs(paths, Path(directory))
        mean_ms |= {
            "add, 12 MP": measure_add_ms(large_paths, 1),
            "phash, 12 MP": measure_mean_ms(
                lambda path: imagehash.phash(load_image(path, HASH_IMAGE_SIZE)), large_paths
            ),
            "pdq, 12 MP": measure_mean_ms(
                lambda path: pdqhash.compute(np.asarray(load_image(path, HASH_IMAGE_SIZE))), large_paths
            ),
        }
    for name, value in mean_ms.items():
        print(f"{name:20}{value:8.2f} ms per image")
    targets = Targets()
    for name, baseline_name, min_speedup in (
        ("signatures", "PyWavelets loop", 50),
        ("add, one core", "PyWavelets loop", 25),
        ("add, one core", "sift", 8),
        ("add, 12 MP", min("phash, 12 MP", "pdq, 12 MP", key=mean_ms.__getitem__), 2),
        ("add, two cores", "add, one core", 1.8),
    ):
        speedup = mean_ms[baseline_name] / mean_ms[name]
        targets.check_minimum(f"{name}: speedup over {baseline_name}", speedup, min_speedup)
    targets.exit_process()


if __name__ == "__main__":
    main()
