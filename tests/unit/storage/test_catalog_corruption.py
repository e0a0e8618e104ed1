"""A corrupt catalog raises `DamageError` or fails `check`, and a repair never makes it look valid."""

import struct

import lmdb
import pytest
from support.images import make_random_signatures

from qbli_faiss import Collection, DamageError, UnreadPicturesError

PAGE_HEADER_BYTES = 16
TRANSACTION_ID_OFFSET, ROOT_PAGE_OFFSET, LAST_PAGE_OFFSET = 144, 128, 136  # in a meta page
SHAPE = (9, 19)


@pytest.fixture
def path(tmp_path):
    """A collection with a segment, a deleted row and a pending row, whose catalog has branch pages."""
    with Collection.create(tmp_path / "collection", step=10) as collection:
        ids = [f"entry {index}" for index in range(100)]
        metadata = [{"title": f"Vase of {1700 + index}"} for index in range(100)]
        collection.add_signatures(ids, make_random_signatures(100, shape=SHAPE), metadata)
        collection.remove("entry 5")
        collection.add_signatures(["pending"], make_random_signatures(1, shape=SHAPE))
    return tmp_path / "collection"


def open_catalog(path):
    return lmdb.open(str(path / "catalog"), lock=False)


def corrupt_first_record(path, prefix):
    with open_catalog(path) as environment, environment.begin(write=True) as transaction:
        key, value = next(item for item in transaction.cursor() if item[0].startswith(prefix))
        transaction.put(key, bytes([value[0] ^ 1]) + value[1:])


def flip_bits(path, offset, mask):
    data = bytearray((path / "catalog/data.mdb").read_bytes())
    data[offset] ^= mask
    (path / "catalog/data.mdb").write_bytes(data)


def read_meta_pages(path):
    """Return the page size, and the transaction id, offset and root of the previous and the last commit."""
    with open_catalog(path) as environment:
        page_bytes = environment.stat()["psize"]
    data = (path / "catalog/data.mdb").read_bytes()

    def read_field(offset):
        return struct.unpack_from("=Q", data, offset)[0]

    return page_bytes, sorted(
        (read_field(offset + TRANSACTION_ID_OFFSET), offset, read_field(offset + ROOT_PAGE_OFFSET))
        for offset in (0, page_bytes)
    )


def read_results(collection):
    hits = collection.search_signature(make_random_signatures(1, shape=SHAPE)[0, 0], 50, 200)
    return list(collection), list(collection.list(text="1700")), [hit.id for hit in hits]


def test_corrupt_metadata_is_never_returned_or_repaired(path, tmp_path):
    data_path = path / "catalog/data.mdb"
    data_path.write_bytes(corrupt_data := data_path.read_bytes().replace(b'of 1760"', b'of 1660"'))

    with Collection.open(path) as collection:
        for operation in (
            lambda: collection.get("entry 60"),
            lambda: collection.update("entry 60", {"year": 1}, merge=True),
            lambda: collection.export(tmp_path / "export"),
            lambda: collection.backup(tmp_path / "backup"),
        ):
            with pytest.raises(DamageError, match="does not match its checksum"):
                operation()
        report = collection.check(repair=True)
        assert collection.get("entry 61").metadata == {"title": "Vase of 1761"}

    assert (len(report.damage), report.repaired) == (1, ())
    assert data_path.read_bytes() == corrupt_data


@pytest.mark.parametrize("prefix", [b"d", b"e", b"f", b"i", b"p", b"t"])
def test_repair_recomputes_only_derived_records(path, prefix):
    with Collection.open(path) as collection:
        expected_results = read_results(collection)
    corrupt_first_record(path, prefix)

    with Collection.open(path) as collection:
        assert "does not match its checksum" in collection.check().damage[0]
        report = collection.check(repair=True)

        assert report.ok == (prefix in b"dit")
        if report.ok:
            assert read_results(collection) == expected_results


def test_repair_salvages_nothing_from_a_segment_with_a_corrupt_manifest(path):
    corrupt_first_record(path, b"m")

    with Collection.open(path) as collection, pytest.raises(UnreadPicturesError, match="99 originals"):
        collection.check(repair=True)


def test_record_is_invalid_under_another_key(path):
    with open_catalog(path) as environment, environment.begin(write=True) as transaction:
        transaction.put(b"ientry 1", transaction.get(b"ientry 2"))

    with Collection.open(path) as collection, pytest.raises(DamageError, match="ientry 1"):
        collection.get("entry 1")


def test_repair_does_not_accept_a_lost_entry(path):
    with open_catalog(path) as environment, environment.begin(write=True) as transaction:
        assert transaction.delete(b"e" + bytes(8))

    with Collection.open(path) as collection:
        assert any("99 entries, but records 100" in line for line in collection.check(repair=True).damage)


@pytest.mark.parametrize(
    ("text", "corrupt_text"),
    [(b'"format":2', b'"format":3'), (b'"count":100', b'"count":101'), (b'"layouts":1', b'"layouts":3')],
)
def test_corrupt_state_is_not_taken_for_a_newer_release(path, text, corrupt_text):
    data_path = path / "catalog/data.mdb"
    data_path.write_bytes(data_path.read_bytes().replace(text, corrupt_text))

    with pytest.raises(DamageError, match="does not match its checksum"):
        Collection.open(path)


@pytest.mark.parametrize("mask", [2, 4])
@pytest.mark.parametrize("commit_index", [0, 1])
def test_check_reports_transaction_id_that_could_undo_a_commit(path, commit_index, mask):
    _, offset, _ = read_meta_pages(path)[1][commit_index]
    flip_bits(path, offset + TRANSACTION_ID_OFFSET, mask)

    with Collection.open(path) as collection:
        assert "transaction id" in collection.check().damage[0]


@pytest.mark.parametrize("byte_index", [2, 5, 7])
def test_open_reports_corrupt_page_count(path, byte_index):
    _, offset, _ = read_meta_pages(path)[1][-1]
    flip_bits(path, offset + LAST_PAGE_OFFSET + byte_index, 2)

    with pytest.raises(DamageError, match=r"data\.mdb is (truncated|corrupt)"):
        Collection.open(path)


@pytest.mark.parametrize("page_name", ["root", "first leaf"])
def test_check_command_reports_node_offset_beyond_the_file(path, qbli, page_name):
    page_bytes, [_, (_, _, page_number)] = read_meta_pages(path)
    if page_name == "first leaf":  # which opening does not read
        root_page = (path / "catalog/data.mdb").read_bytes()[page_number * page_bytes :]
        [node_offset] = struct.unpack_from("=H", root_page, PAGE_HEADER_BYTES)
        [page_number] = struct.unpack_from("=I", root_page, node_offset)
    for node_index in range(2):
        flip_bits(path, page_number * page_bytes + PAGE_HEADER_BYTES + 2 * node_index + 1, 0xF0)

    process = qbli("check", path, status=1)

    assert "data.mdb is corrupt" in process.stdout + process.stderr
