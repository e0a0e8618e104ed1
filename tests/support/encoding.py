"""A gradient test image, and helpers that encode and decode in memory."""

import io
import struct
import zlib

import numpy as np
from PIL import Image

from qbli_faiss.imaging import decode

GRADIENT = np.add.outer(np.arange(48) * 2, np.arange(64) * 2.5).round().astype(np.uint8)
GRADIENT_IMAGE = Image.fromarray(GRADIENT)


def encode_image(image, format_name, **options):
    file = io.BytesIO()
    image.save(file, format_name, **options)
    return file.getvalue()


def decode_single_page(image, **options):
    (picture,) = decode(image, **options)
    return picture


def encode_raw_png(width, bit_depth, color_type, rows, transparent_color=None, extra_chunks=()):
    """Encode the PNG variants that Pillow reads but cannot write."""
    chunks = [b"IHDR" + struct.pack(">2I5B", width, len(rows), bit_depth, color_type, 0, 0, 0)]
    chunks += [b"tRNS" + transparent_color] if transparent_color else []
    chunks += extra_chunks
    chunks += [b"IDAT" + zlib.compress(b"".join(b"\0" + row for row in rows)), b"IEND"]
    body = (
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )
    return b"\x89PNG\r\n\x1a\n" + b"".join(body)
