"""Import of optional libraries."""

from importlib import import_module
from types import ModuleType

from qbli_faiss.errors import ImageError, QbliError

_EXTRA_NAMES = {
    "fsspec": "remote",
    "imagecodecs": "codecs",
    "narwhals": "tables",
    "openpyxl": "tables",
    "pillow_heif": "heic",
    "pyarrow.parquet": "tables",
    "rawpy": "raw",
    "s3fs": "s3",
}


def import_extra(module_name: str, feature: str, error_type: type[QbliError] = ImageError) -> ModuleType:
    """Import an optional module, or raise an `error_type` that names `feature` and the extra to install."""
    try:
        return import_module(module_name)
    except ImportError as error:
        extra = _EXTRA_NAMES[module_name]
        raise error_type(
            f"{feature} requires the {extra} extra: pip install 'qbli-faiss[{extra}]'"
        ) from error
