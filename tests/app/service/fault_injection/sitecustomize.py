"""Loaded by Python at start-up. Makes the JPEG-LS decoder fail like native code, as a file selects."""

import ctypes
import os
import resource
import time
from contextlib import suppress
from pathlib import Path

import imagecodecs

CONTROL_DIRECTORY = Path(os.environ["FAULT_CONTROL_DIRECTORY"])
original_decode = imagecodecs.jpegls_decode


def read_mode():
    with suppress(FileNotFoundError):
        return (CONTROL_DIRECTORY / "mode").read_text()


def decode_with_fault(*arguments, **options):
    if read_mode():
        (CONTROL_DIRECTORY / "decoder.pid").write_text(str(os.getpid()))
    if read_mode() == "crash":
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        ctypes.string_at(0)
    if read_mode() == "hang":
        ctypes.CDLL(None).sleep(1000)
    if read_mode() == "hang with the GIL":
        ctypes.PyDLL(None).sleep(1000)
    while read_mode() == "pause":
        time.sleep(0.02)
    return original_decode(*arguments, **options)


imagecodecs.jpegls_decode = decode_with_fault
