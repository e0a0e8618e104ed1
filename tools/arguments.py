"""Command-line arguments that the scripts share."""

import argparse
from pathlib import Path


def create_parser(description):
    """Return an argument parser that keeps the line breaks of `description`."""
    return argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )


def add_image_directories_option(parser):
    """Add the required option `--pictures`, stored as `image_directories`."""
    parser.add_argument(
        "--pictures",
        dest="image_directories",
        metavar="DIR",
        type=Path,
        nargs="+",
        required=True,
        help="directories of the images to index",
    )
