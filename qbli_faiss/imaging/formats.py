"""Format detection by magic number, and lookup of the Pillow plugin for a format."""

import re
from functools import cache
from importlib import import_module

from PIL.ImageFile import ImageFile

from qbli_faiss.errors import ImageError
from qbli_faiss.extras import import_extra

HEADER_BYTES = 2064  # Bytes read for detection. The last signature, of Photo CD, is at offset 2048.

# A file with one of these suffixes is reported if it is invalid. Those that other file types share, such as
# .raw, .fit, .msp and .pcd, are omitted: such a file is listed only if it has a signature.
_SUFFIXES = """
    .jpg .jpeg .jpe .jfif .mpo .png .apng .tif .tiff .pdf .webp .avif .heic .heif .hif
    .jp2 .j2k .j2c .jpf .jpx .gif .bmp .pbm .pgm .ppm .pnm .pfm .jpc .psd .psb .jxl
    .dng .cr2 .cr3 .crw .nef .nrw .arw .sr2 .raf .orf .rw2 .rwl .pef .srw .3fr .iiq .mrw .x3f
    .tga .pcx .dcx .ico .icns .dib .qoi .sgi .dds .fits .xbm .xpm
"""
IMAGE_SUFFIXES = frozenset(_SUFFIXES.split())

# Each group has the name of the format's Pillow plugin, or of its case in the decoder. A magic number that is
# short enough to occur in other files is followed by further header fields.
_SIGNATURE_PATTERN = re.compile(
    rb"""
      (?P<Jpeg>   \xff\xd8\xff )
    | (?P<Png>    \x89PNG\r\n\x1a\n )
    | (?P<Raw>    II\*\0 .{4} (?:CR\x02 | IIII) | (?:IIR[OS] | IIU\0) [\x08\x18]\0\0\0 | MMOR\0
                  | .{4} ftypcrx\x20 | FUJIFILMCCD-RAW | II\x1a\0\0\0HEAPCCDR | \0MRM\0 | FOVb .\0 )
    | (?P<Tiff>   II[*+]\0 | MM\0[*+] )
    | (?P<Pdf>    (?:\xef\xbb\xbf)? \s* %PDF-\d )
    | (?P<WebP>   RIFF .{4} WEBP )
    | (?P<Avif>   .{4} ftyp (?:m(?:if|sf)1 (?:.{4}){1,6}?)? avi[fs] )
    | (?P<Heif>   .{4} ftyp (?:hei[cxms] | hev[cxms] | m(?:if|sf)1) )
    | (?P<Jpeg2K> \xff\x4f\xff\x51 | \0\0\0\x0cjP\x20\x20\r\n\x87\n )
    | (?P<Gif>    GIF8[79]a )
    | (?P<Bmp>    BM .{12} [\x0c\x28\x34\x38\x40\x6c\x7c] \0\0\0 )
    | (?P<Ppm>    P[1-6f] (?: (?:\s | \#[^\r\n]*+)++ \d++ ){2} \s )
    | (?P<Psd>    8BPS \0[\x01\x02] )
    | (?P<JpegXl> \0\0\0\x0cJXL\x20\r\n\x87\n )
    | (?P<Qoi>    qoif .{8} [\x03\x04] [\0\x01] )
    | (?P<Dcx>    \xb1\x68\xde\x3a )
    | (?P<Dds>    DDS\x20 \x7c\0\0\0 )
    | (?P<Icns>   icns \0 )
    | (?P<Sgi>    \x01\xda [\0\x01] [\x01\x02] \0[\x01-\x03] .{4} \0[\x01-\x04] )
    | (?P<Sun>    \x59\xa6\x6a\x95 )
    | (?P<Fits>   SIMPLE\x20\x20=\x20+T )
    | (?P<Xpm>    /\*\x20XPM\x20\*/ )
    | (?P<Msp>    (?:DanM | LinS) .{22} \0{6} )
    | (?P<Blp>    BLP[12] [\0\x01]\0\0\0 )
    | (?P<Ftex>   FTEX .\0\0\0 )
    | (?P<Gbr>    \0\0 .. \0\0\0\x02 .{12} GIMP )
    | (?P<Pixar>  \x80\xe8\0\0 .{420} \x0e\0\x02\0 )
    | (?P<XVThumb> P7\x20332 \s )
    | (?P<Pcd>    .{2048} PCD_IPI )
    # PDFium accepts 1024 bytes before the header. An archive can have a PDF there, and a text can quote one.
    | (?P<Pdf_>   (?! PK | 7z | Rar! | .{257} ustar )
                  .{1,1024}? %PDF-\d\.\d (?:\s | %[^\r\n]*+)++ \d+\s+\d+\s+obj )
    """,
    re.VERBOSE | re.DOTALL,
)
# These headers also occur in other files, so they are decoded but are no reason to list a file.
_WEAK_SIGNATURE_PATTERN = re.compile(
    rb"""
      (?P<JpegXl> \xff\x0a )
    | (?P<Pcx>    \x0a [\0\x02\x03\x05] \x01 [\x01\x02\x04\x08] )
    | (?P<Ico>    \0\0\x01\0 [^\0]\0 )
    | (?P<Cur>    \0\0\x02\0 [^\0]\0 )
    | (?P<Dib>    [\x28\x34\x38\x40\x6c\x7c] \0\0\0 .{8} \x01\0 )
    | (?P<Xbm>    \s* \#define\x20 \S*_width\x20 )
    | (?P<McIdas> \0{7} \x04 )
    | (?P<Spider> \0\0\x80\x3f .{12} \0\0\x80\x3f | \x3f\x80\0\0 .{12} \x3f\x80\0\0 )
    | (?P<Tga>    . (?:\x01 [\x01\x09] | [\0\x01] [\x02\x03\x0a\x0b]) .{13} [\x01\x08\x10\x18\x20] )
    """,
    re.VERBOSE | re.DOTALL,
)


def has_image_signature(header: bytes) -> bool:
    """Return whether `header`, the first `HEADER_BYTES` bytes of a file, matches a supported format."""
    return _SIGNATURE_PATTERN.match(header) is not None


def detect_format(header: bytes) -> str:
    """Return the name of the format that `header` matches, such as "Jpeg" or "Pdf".

    Raises:
        ImageError: `header` is empty or matches no supported format.
    """
    match = _SIGNATURE_PATTERN.match(header) or _WEAK_SIGNATURE_PATTERN.match(header)
    if match and match.lastgroup:
        return match.lastgroup.removesuffix("_")  # Group names must be unique.
    if not header:
        raise ImageError("the file is empty")
    raise ImageError("not a supported image (JPEG, PNG, TIFF, PDF, WebP, AVIF, HEIC, camera raw and others)")


@cache
def load_plugin_class(format_name: str) -> type[ImageFile]:
    """Import the plugin class of a format. Unlike `Image.open`, the class reports why it rejects a file.

    Raises:
        ImageError: The format is HEIC, and `pillow_heif` is not installed.
    """
    if format_name == "Heif":
        plugin = import_extra("pillow_heif", "HEIC")
    else:
        plugin = import_module(f"PIL.{'Bmp' if format_name == 'Dib' else format_name}ImagePlugin")
    plugin_class: type[ImageFile] = getattr(plugin, f"{format_name}ImageFile")
    return plugin_class
