"""OpenCV runs on one thread inside the scope, also after a fork, and keeps the host's setting outside it."""

import subprocess
import sys

import pytest

SCRIPT = """
import os, signal
import {first_import}
import cv2, numpy

cv2.setNumThreads(3)
cv2.GaussianBlur(numpy.zeros((2000, 2000), numpy.uint8), (9, 9), 0)  # starts the pool
if os.fork():
    raise SystemExit(os.waitstatus_to_exitcode(os.wait()[1]))
signal.alarm(60)
from qbli_faiss.opencv_threads import single_threaded_opencv

with single_threaded_opencv:
    with single_threaded_opencv:
        pass
    print(cv2.getNumThreads())
print(cv2.getNumThreads())
"""


@pytest.mark.parametrize(("first_import", "expected_counts"), [("qbli_faiss", "1 3"), ("cv2", "3 3")])
def test_scope_in_forked_child(first_import, expected_counts):
    output = subprocess.check_output(
        [sys.executable, "-c", SCRIPT.format(first_import=first_import)], text=True
    )

    assert output.split() == expected_counts.split()
