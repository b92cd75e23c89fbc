"""Fault injection for processes that have this directory on PYTHONPATH.

A marker file beside the image `NAME` takes effect when the step module `STAGE` opens that image:

- `.NAME.STAGE.crash` kills the worker.
- `.NAME.STAGE.hold` blocks the worker until the marker is deleted. Each blocked worker creates `.held-PID`.
- `.slow` delays every image in its directory by 0.1 s.

Decoding an image that is 13 pixels wide kills any process, which simulates a decoder crash.
"""

import os
import signal
import sys
import time
import traceback
from pathlib import Path

from PIL import ImageFile


def inject_faults(event, arguments):
    if event != "open" or not str(arguments[0]).endswith(".jpg"):
        return
    image_path = Path(arguments[0])
    files = (Path(frame.f_code.co_filename) for frame, _ in traceback.walk_stack(sys._getframe()))
    for stage in {file.stem for file in files if "stages" in file.parts[-3:-1]}:
        if image_path.with_name(f".{image_path.name}.{stage}.crash").exists():
            os.kill(os.getpid(), signal.SIGKILL)
        if image_path.with_name(".slow").exists():
            time.sleep(0.1)
        while image_path.with_name(f".{image_path.name}.{stage}.hold").exists():
            image_path.with_name(f".held-{os.getpid()}").touch()
            time.sleep(0.05)


def open_and_record_width(image, *arguments, original_init=ImageFile.ImageFile.__init__):
    original_init(image, *arguments)
    image.stored_width = image.width  # a JPEG's `width` shrinks if it is decoded at a reduced scale


def load_or_crash(image, original_load=ImageFile.ImageFile.load):
    if getattr(image, "stored_width", 0) == 13:
        os.kill(os.getpid(), signal.SIGKILL)
    return original_load(image)


sys.addaudithook(inject_faults)
ImageFile.ImageFile.__init__, ImageFile.ImageFile.load = open_and_record_width, load_or_crash
