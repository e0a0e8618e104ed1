"""Corrupt headers and offsets raise `DamageError`, also in files too large for a full checksum on opening."""

import numpy as np
import pytest
from support.images import make_random_signatures, make_test_image

from qbli_faiss import Collection, DamageError
from qbli_faiss.storage import segment_files
from qbli_faiss.storage.columns import dense_vector
from qbli_faiss.storage.file_headers import encode_npy_header, has_expected_faiss_header, parse_npy_header
from tools.benchmarks.corruption import FAILURE_NAMES, run_bit_flip_test

NPY_HEADER_BYTES = 128


@pytest.fixture
def large_files(monkeypatch):
    """Treat every file as large, and keep its tail short."""
    monkeypatch.setattr(segment_files, "MAX_FULL_CHECKSUM_BYTES", 0)
    monkeypatch.setattr(segment_files, "CHECKSUM_TAIL_BYTES", 1)


@pytest.fixture
def image_path(large_files, tmp_path):
    with Collection.create(tmp_path / "collection", step=10) as collection:
        collection.add(make_test_image(0), "image")
        collection.rebuild()
    return tmp_path / "collection"


def flip_bit(data, bit_index):
    data = bytearray(data)
    data[bit_index // 8] ^= 1 << bit_index % 8
    return bytes(data)


@pytest.mark.parametrize("dtype", ["?", "u1", "u2", "i4", "u4", "i8", "u8"])
def test_every_flip_in_npy_header_is_rejected_or_harmless(dtype):
    content = encode_npy_header(dtype, (30, 16)) + np.ones((30, 16), dtype).tobytes()
    expected = (30, 16), np.dtype(dtype).str, NPY_HEADER_BYTES

    headers = {parse_npy_header(flip_bit(content, bit_index)) for bit_index in range(8 * NPY_HEADER_BYTES)}

    assert parse_npy_header(content) == expected
    assert headers <= {None, expected}


@pytest.mark.parametrize("metric", ["l1", "l2"])
@pytest.mark.parametrize("is_ivf", [False, True])
def test_every_flip_in_faiss_header_is_rejected(monkeypatch, tmp_path, metric, is_ivf):
    monkeypatch.setattr(dense_vector, "MIN_IVF_ROWS", 100 if is_ivf else 101)
    monkeypatch.setattr(dense_vector, "TRAINING_VECTORS_PER_LIST", 10)
    column = dense_vector.DenseVectorColumn("vectors", ["index"], 2, metric)
    data = column.build_in_memory([row.tobytes() for row in make_random_signatures(100, shape=(2,))])
    column.write(segment_files.SegmentFiles(tmp_path, {}), [(data, np.arange(100))])
    content = (tmp_path / "index.faiss").read_bytes()
    arguments = 2, dense_vector.FAISS_METRICS[metric], dense_vector.BASE_NPROBE
    payload_bytes = 10 * 8 + 100 * (8 + 8) if is_ivf else 100 * 8  # centroids, vectors and labels

    accepted_count = sum(
        has_expected_faiss_header(flip_bit(content, bit_index), *arguments)
        for bit_index in range(8 * len(content))
    )

    assert accepted_count == 8 * payload_bytes


@pytest.mark.parametrize(
    ("file_name", "offset"),
    [
        ("thumbnails.npy", 10),
        ("layouts.signs.npy", 61),
        ("rows.npy", NPY_HEADER_BYTES + 2),
        ("layouts.owners.npy", NPY_HEADER_BYTES + 3),
        ("keypoints.offsets.npy", NPY_HEADER_BYTES + 5),
        ("keypoints.starts.npy", NPY_HEADER_BYTES + 3),
        ("p*.faiss", 12),
    ],
)
def test_search_reports_corrupt_header_or_offset(image_path, file_name, offset):
    for path in image_path.glob(f"segments/*/{file_name}"):
        path.write_bytes(flip_bit(path.read_bytes(), 8 * offset + 6))

    with pytest.raises(DamageError, match=file_name.replace("*", ".*")):
        collection = Collection.open(image_path, readonly=True)
        for method in ("signature", "auto", "keypoints"):
            collection.search(make_test_image(0), method=method)


def test_search_ignores_postings_that_are_out_of_range(image_path):
    [path] = image_path.glob("segments/*/keypoints.postings.npy")
    postings = np.load(path, mmap_mode="r+")
    postings[:-1:2] |= np.uint64(1 << 63)
    postings.flush()

    with Collection.open(image_path) as collection:
        assert collection.search(make_test_image(0), method="keypoints")[0].id == "image"
        assert collection.check().damage == (f"{path} does not match its checksum",)


def test_search_reports_corrupt_ivf_label(large_files, monkeypatch, tmp_path):
    monkeypatch.setattr(dense_vector, "MIN_IVF_ROWS", 100)
    monkeypatch.setattr(dense_vector, "TRAINING_VECTORS_PER_LIST", 10)
    with Collection.create(tmp_path / "collection", step=10) as collection:
        signatures = make_random_signatures(100, shape=collection.settings.shape)
        collection.add_signatures(map(str, range(100)), signatures)
    for path in tmp_path.rglob("*.faiss"):
        path.write_bytes(flip_bit(path.read_bytes(), -8 * 5))

    with pytest.raises(DamageError, match="faiss does not match its checksum"):
        Collection.open(tmp_path / "collection").search_signature(signatures[0, 0], 50, 100)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_random_bit_flips_are_detected_or_harmless(tmp_path):
    counts = run_bit_flip_test(tmp_path, 9, seed=0)

    assert {name: counts[name] for name in FAILURE_NAMES} == dict.fromkeys(FAILURE_NAMES, 0)
    assert counts["query error, check failed"] > 0
