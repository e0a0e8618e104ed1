"""Encoders of one RGB image in the formats and sample layouts that are beyond a plain `Image.save`."""

import io
import struct

import imagecodecs
import numpy as np
import tifffile
from PIL import Image, ImageCms, PngImagePlugin

from support.encoding import encode_image

PROFILES = {
    "adobe_rgb": imagecodecs.cms_profile("adobergb"),
    "display_p3": imagecodecs.cms_profile("displayp3"),
    "prophoto": imagecodecs.cms_profile(
        "rgb",
        whitepoint=(0.3457, 0.3585),
        primaries=(0.7347, 0.2653, 0.1596, 0.8404, 0.0366, 0.0001),
        gamma=1.8,
    ),
}
_XYZ_TO_LINEAR_SRGB = (32406, -15372, -4986, -9689, 18758, 415, 557, -2040, 10570)  # In units of 1/10,000.


def scale_samples(image, white_level, dtype):
    samples = np.asarray(image) / 255 * white_level
    return (samples if np.dtype(dtype).kind == "f" else samples.round()).astype(dtype)


def convert_to_profile(image, profile_name):
    output_profile = io.BytesIO(PROFILES[profile_name])
    return ImageCms.profileToProfile(image, ImageCms.createProfile("sRGB"), output_profile)


def encode_tiff(samples, photometric="rgb", **options):
    file = io.BytesIO()
    if options.get("planarconfig") == "separate":
        samples = np.moveaxis(samples, -1, 0)
    tifffile.imwrite(file, samples, photometric=photometric, metadata=None, **options)
    return file.getvalue()


def encode_tiff_with_subifd(samples, photometric="rgb", parent_tags=(), **options):
    """Store a black thumbnail in the first directory, and `samples` in its sub-IFD."""
    file = io.BytesIO()
    with tifffile.TiffWriter(file) as writer:
        thumbnail = np.zeros((6, 8, 3), np.uint8)
        writer.write(
            thumbnail, photometric="rgb", subfiletype=1, subifds=1, extratags=parent_tags, metadata=None
        )
        writer.write(samples, photometric=photometric, metadata=None, **options)
    return file.getvalue()


def encode_dng(image, orientation=1, preview=None):
    """Encode the Bayer mosaic of a camera whose color space is linear sRGB, with an optional JPEG preview."""
    encoded = np.asarray(image) / 255
    linear = np.where(encoded < 0.04045, encoded / 12.92, ((encoded + 0.055) / 1.055) ** 2.4)
    rows, columns = np.indices(linear.shape[:2])
    mosaic = (linear[rows, columns, rows % 2 + columns % 2] * 65535).round().astype(np.uint16)
    camera_tags = [
        (274, "H", 1, orientation),
        (50706, "B", 4, (1, 4, 0, 0)),  # DNGVersion
        (50708, "s", 0, "Test camera"),  # UniqueCameraModel
        (50721, "2i", 9, [part for value in _XYZ_TO_LINEAR_SRGB for part in (value, 10_000)]),  # ColorMatrix1
        (50728, "2I", 3, (1,) * 6),  # AsShotNeutral
        (50778, "H", 1, 21),  # CalibrationIlluminant1: D65
    ]
    sensor_tags = [(33421, "H", 2, (2, 2)), (33422, "B", 4, (0, 1, 1, 2))]  # The RGGB pattern.
    file = io.BytesIO()
    with tifffile.TiffWriter(file) as writer:
        options = {"compression": "jpeg", "rowsperstrip": preview.height} if preview else {}
        thumbnail = np.asarray(preview or Image.new("RGB", (8, 6)))
        writer.write(thumbnail, subfiletype=1, subifds=1, extratags=camera_tags, metadata=None, **options)
        writer.write(mosaic, photometric="cfa", extratags=sensor_tags, metadata=None)
    return file.getvalue()


def encode_psd(
    samples, color_mode=3, *, version=1, is_compressed=False, layer_count=0, resources=(), palette=b""
):
    """Encode the composite `samples`, of shape (height, width, channel_count), and no layer data."""
    height, width, channel_count = samples.shape
    header = struct.pack(">H6xHIIHH", version, channel_count, height, width, 8 * samples.itemsize, color_mode)
    blocks = b"".join(
        b"8BIM" + struct.pack(">HHI", resource_id, 0, len(value)) + value + bytes(len(value) % 2)
        for resource_id, value in resources
    )
    layers = (
        struct.pack(">QQh", 10, 2, layer_count) if version == 2 else struct.pack(">IIh", 6, 2, layer_count)
    )
    planes = np.moveaxis(samples, -1, 0).astype(samples.dtype.newbyteorder(">"))
    rows = [row.tobytes() for plane in planes for row in plane]
    if is_compressed:
        rows = [imagecodecs.packbits_encode(row) for row in rows]
        rows.insert(0, np.array([len(row) for row in rows], f">u{2 * version}").tobytes())
    sections = b"".join(struct.pack(">I", len(section)) + section for section in (palette, blocks))
    return b"8BPS" + header + sections + layers + struct.pack(">H", is_compressed) + b"".join(rows)


def encode_dcx(*pages):
    files = [encode_image(page, "PCX") for page in pages]
    offsets = np.cumsum([8 + 4 * len(files), *map(len, files[:-1])])
    return struct.pack(f"<{len(files) + 2}I", 0x3ADE68B1, *offsets, 0) + b"".join(files)


def _add_channel(samples, value):
    return np.dstack([samples, np.full(samples.shape[:2], value, samples.dtype)])


def _get_lab_planes(image):
    """Return L*, a* + 128 and b* + 128."""
    return np.dstack([np.asarray(plane) for plane in image.convert("LAB").split()])


def _encode_lab_tiff(image):
    samples = _get_lab_planes(image).astype(np.uint16) * np.uint16([257, 256, 256]) ^ np.uint16(
        [0, 2**15, 2**15]
    )
    return encode_tiff(samples, "cielab")


def _encode_palette_tiff(image):
    colors, indexes = np.unique(np.asarray(image).reshape(-1, 3) | 3, axis=0, return_inverse=True)
    colormap = np.pad(colors.astype(np.uint16) * 257, ((0, 65536 - len(colors)), (0, 0))).T
    return encode_tiff(indexes.reshape(image.height, -1).astype(np.uint16), "palette", colormap=colormap)


def _encode_png_with_large_text(image):
    chunks = PngImagePlugin.PngInfo()
    chunks.add_text("Raw profile type xmp", "0" * 1_500_000, zip=True)
    chunks.add_itxt("Comment", "0" * 1_500_000, zip=True)
    return encode_image(image, "PNG", pnginfo=chunks)


def _encode_fits(image):
    values = {
        "SIMPLE": "T",
        "BITPIX": 16,
        "NAXIS": 2,
        "NAXIS1": image.width,
        "NAXIS2": image.height,
        "BZERO": 32768,
    }
    cards = "".join(f"{key:8}= {value:>20}".ljust(80) for key, value in values.items()) + "END"
    samples = scale_samples(image.convert("L"), 65535, "i4")[::-1] - 32768
    return cards.ljust(2880).encode() + samples.astype(">i2").tobytes()


def _tiff(white_level, dtype, photometric="rgb", *, mode="RGB", alpha=None, **options):
    def encode(image):
        samples = scale_samples(image.convert(mode), white_level, dtype)
        if alpha:
            return encode_tiff(
                _add_channel(samples, white_level), photometric, extrasamples=[alpha], **options
            )
        return encode_tiff(samples, photometric, **options)

    return encode


def _gray_tiff(white_level, dtype, **options):
    return _tiff(white_level, dtype, "minisblack", mode="L", **options)


def _pillow(format_name, mode="RGB", **options):
    return lambda image: encode_image(image.convert(mode), format_name, **options)


def _tagged(format_name, profile_name, **options):
    profile = PROFILES[profile_name]
    return lambda image: encode_image(
        convert_to_profile(image, profile_name), format_name, icc_profile=profile, **options
    )


def _png(white_level, mode):
    return lambda image: imagecodecs.png_encode(
        scale_samples(image.convert(mode), white_level, "u2"), level=1
    )


def _jpeg_xl(white_level, dtype, mode="RGB", **options):
    return lambda image: imagecodecs.jpegxl_encode(
        scale_samples(image.convert(mode), white_level, dtype), effort=1, **options
    )


# By file name. Those that start with "gray" lose the color.
ENCODERS = {
    "10_bit.tif": _tiff(1023, "u2", bitspersample=10),
    "12_bit.tif": _tiff(4095, "u2", bitspersample=12),
    "14_bit.tif": _tiff(16383, "u2", bitspersample=14),
    "14_of_16_bits.tif": _tiff(16383, "u2", compression="lzw"),
    "12_of_16_bits_alpha.tif": _tiff(4095, "u2", alpha="unassalpha"),
    "12_of_16_bits_premultiplied.tif": _tiff(4095, "u2", alpha="assocalpha"),
    "12_of_16_bits_planes.tif": _tiff(4095, "u2", planarconfig="separate", compression="lzw"),
    "uint32.tif": _tiff(2**32 - 1, "u4", byteorder=">"),
    "int16.tif": _tiff(32767, "i2"),
    "float16.tif": _tiff(1, "f2"),
    "float32_predictor.tif": _tiff(1, "f4", compression="zlib", predictor=True),
    "float64_planes.tif": _tiff(255, "f8", planarconfig="separate", bigtiff=True),
    "planes_alpha.tif": _tiff(255, "u1", planarconfig="separate", alpha="unassalpha"),
    "cmyk_alpha.tif": _tiff(255, "u1", "separated", mode="CMYK", alpha="unassalpha"),
    "cmyk_16_bit_premultiplied.tif": _tiff(65535, "u2", "separated", mode="CMYK", alpha="assocalpha"),
    "lab_16_bit.tif": _encode_lab_tiff,
    "icc_lab.tif": lambda image: encode_tiff(_get_lab_planes(image), "icclab"),
    "palette_16_bit.tif": _encode_palette_tiff,
    "ycbcr.tif": _tiff(255, "u1", "ycbcr", mode="YCbCr", subsampling=(1, 1)),
    "zstd.tif": _tiff(255, "u1", compression="zstd"),
    "webp.tif": _tiff(255, "u1", compression="webp", compressionargs={"lossless": False, "level": 95}),
    "jpeg_xl.tif": _tiff(255, "u1", compression="jpegxl", compressionargs={"effort": 1}),
    "jpeg_2000.tif": _tiff(255, "u1", compression="jpeg2000", tile=(128, 128)),
    "lerc.tif": _tiff(1, "f4", compression="lerc"),
    "jpeg_12_bit.tif": _tiff(4095, "u2", compression="jpeg", bitspersample=12, compressionargs={"level": 95}),
    "subifd.tif": lambda image: encode_tiff_with_subifd(np.asarray(image)),
    "prophoto_16_bit.tif": lambda image: encode_tiff(
        scale_samples(convert_to_profile(image, "prophoto"), 65535, "u2"), iccprofile=PROFILES["prophoto"]
    ),
    "gray_6_bit.tif": _gray_tiff(63, "u1", bitspersample=6),
    "gray_11_bit.tif": _gray_tiff(2047, "u2", bitspersample=11),
    "gray_int8.tif": lambda image: encode_tiff(
        (np.asarray(image.convert("L")) ^ 128).view("i1"), "minisblack"
    ),
    "gray_uint32.tif": _gray_tiff(2**32 - 1, "u4"),
    "gray_14_of_16_bits.tif": _gray_tiff(16383, "u2"),
    "gray_16_bit_alpha.tif": _gray_tiff(65535, "u2", alpha="unassalpha"),
    "gray_planes_alpha.tif": _gray_tiff(255, "u1", alpha="unassalpha", planarconfig="separate"),
    "gray_white_is_zero.tif": lambda image: encode_tiff(
        1023 - scale_samples(image.convert("L"), 1023, "u2"), "miniswhite", bitspersample=10
    ),
    "14_of_16_bits.png": _png(16383, "RGB"),
    "12_of_16_bits_alpha.png": _png(4095, "RGBA"),
    "gray_12_of_16_bits_alpha.png": _png(4095, "LA"),
    "large_text.png": _encode_png_with_large_text,
    "large_profile.png": lambda image: encode_image(
        convert_to_profile(image, "prophoto"), "PNG", icc_profile=PROFILES["prophoto"] + bytes(1_500_000)
    ),
    "display_p3.png": _tagged("PNG", "display_p3"),
    "adobe_rgb.jpg": _tagged("JPEG", "adobe_rgb", quality=95),
    "prophoto.webp": _tagged("WEBP", "prophoto", lossless=True, method=0),
    "no_end_marker.jpg": lambda image: encode_image(image, "JPEG", quality=95, progressive=True)[:-2],
    "leading_bytes.pdf": lambda image: b"X-Padding: 0\r\n" * 70 + encode_image(image, "PDF", quality=95),
    "8_bit.psd": lambda image: encode_psd(np.asarray(image)),
    "saved_selection.psd": lambda image: encode_psd(_add_channel(np.asarray(image), 0), is_compressed=True),
    "16_bit.psb": lambda image: encode_psd(scale_samples(image, 65535, "u2"), version=2, is_compressed=True),
    "cmyk.psd": lambda image: encode_psd(~np.asarray(image.convert("CMYK")), 4),
    "lab.psd": lambda image: encode_psd(_get_lab_planes(image), 9),
    "prophoto.psd": lambda image: encode_psd(
        scale_samples(convert_to_profile(image, "prophoto"), 1, "f4"),
        resources=[(1039, PROFILES["prophoto"])],
    ),
    "gray_indexed.psd": lambda image: encode_psd(
        ~np.asarray(image.convert("L"))[..., None], 2, palette=bytes(range(256))[::-1] * 3
    ),
    "lossy.jxl": _jpeg_xl(255, "u1", distance=0.5),
    "12_bit_alpha.jxl": _jpeg_xl(4095, "u2", "RGBA", bitspersample=12, usecontainer=True),
    "prophoto.jxl": lambda image: imagecodecs.jpegxl_encode(
        np.asarray(convert_to_profile(image, "prophoto")), effort=1, iccprofile=PROFILES["prophoto"]
    ),
    "animation.jxl": lambda image: imagecodecs.jpegxl_encode(np.stack([image, image.rotate(180)]), effort=1),
    "gray.jxl": _jpeg_xl(65535, "u2", "L"),
    "bayer.dng": encode_dng,
    "color.tga": _pillow("TGA", compression="tga_rle"),
    "color.pcx": _pillow("PCX"),
    "color.dcx": encode_dcx,
    "color.dib": _pillow("DIB"),
    "color.qoi": lambda image: imagecodecs.qoi_encode(np.asarray(image)),
    "color.sgi": _pillow("SGI"),
    "color.dds": _pillow("DDS"),
    "color.ico": lambda image: encode_image(image, "ICO", sizes=[image.size]),
    "color.ras": lambda image: struct.pack(">8I", 0x59A66A95, *image.size, 24, 0, 3, 0, 0) + image.tobytes(),
    "gray.fits": _encode_fits,
    "gray.pfm": _pillow("PPM", "F"),
}
