"""Run rclone's S3-compatible server on loopback."""

import re
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path
from tempfile import NamedTemporaryFile

ACCESS_KEY, SECRET_KEY = "local-access-key", "local-secret-key"


@contextmanager
def run_s3_server(directory, *options):
    """Serve each subdirectory as a bucket. Yield fsspec's configuration for the server."""
    with NamedTemporaryFile() as log:
        command = ["rclone", "serve", "s3", directory, "--addr", "127.0.0.1:0", "--config", ""]
        command += ["--auth-key", f"{ACCESS_KEY},{SECRET_KEY}", "--log-file", log.name, *options]
        with subprocess.Popen(command) as server:
            try:
                while not (match := re.search(r"http://127\.0\.0\.1:\d+", Path(log.name).read_text())):
                    if server.poll() is not None:
                        raise RuntimeError(f"rclone 1.65 or later is required: {Path(log.name).read_text()}")
                    time.sleep(0.02)
                # With explicit keys and region, the client looks for no other source of credentials.
                yield {
                    "endpoint_url": match[0],
                    "key": ACCESS_KEY,
                    "secret": SECRET_KEY,
                    "client_kwargs": {"region_name": "us-east-1"},
                    # rclone sends the checksum of a whole object with a range of it.
                    "config_kwargs": {"proxies": {}, "response_checksum_validation": "when_required"},
                }
            finally:
                server.terminate()
