"""How fast a GPU is fed: the command with stored outputs in place of the models, beside a loop that only decodes."""

import json
import os
import resource
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from time import perf_counter

import numpy as np
from common import COCO_ROOT, create_parser, describe_machine, link_images, read_classes
from model_cache import run_with_cache
from PIL import Image
from replay.stored_outputs import KEYS_FILE_NAME, compute_pixel_key
from throughput import print_step_times, time_command, write_copies

from lexidet.schemas.images.decoding import open_image
from lexidet.schemas.io.fingerprints import compute_content_id


def time_decoding(paths: list[Path], thread_count: int) -> float:
    start_time = perf_counter()
    with ThreadPoolExecutor(thread_count) as pool:
        sum(pool.map(lambda path: Image.open(path).convert("RGB").width, paths))
    return perf_counter() - start_time


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--distinct", type=int, default=100, help="photos on which the real models run, once")
    parser.add_argument("--photos", type=int, nargs="+", default=[1000, 10_000])
    parser.add_argument("--executor", default="auto")
    arguments = parser.parse_args()
    directory, originals = arguments.work / "coco", sorted((COCO_ROOT / "val").iterdir())[: arguments.distinct]
    stored_run, core_count = directory / f"run-stored-{len(originals)}", os.process_cpu_count() or 1
    run_with_cache(link_images(directory / f"val-{len(originals)}", originals), stored_run, read_classes(), {}, "label")
    files = [path.read_bytes() for path in originals]
    keys = (compute_pixel_key(np.asarray(open_image(path).pixels)) for path in originals)
    (stored_run / KEYS_FILE_NAME).write_text(json.dumps(dict(zip(map(compute_content_id, files), keys, strict=True))))
    search_path = filter(None, [str(Path(__file__).parent / "replay"), os.environ.get("PYTHONPATH")])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(search_path), "LEXIDET_STORED_OUTPUTS": str(stored_run)}
    print(describe_machine())
    for count in arguments.photos:
        paths = write_copies(source := arguments.work / f"feeding/photos-{count}", files, count)
        loop_seconds, parallel_seconds = (time_decoding(paths, thread_count) for thread_count in (1, core_count))
        settings = {"ray.executor": arguments.executor}
        seconds, job_graph = time_command(
            source, arguments.work / "feeding/run", read_classes(), settings, env=environment
        )
        print(
            f"{count} photos: {seconds:.1f} s; {seconds / loop_seconds:.1f}x the decoding loop's {loop_seconds:.1f} s, "
            f"and {seconds / parallel_seconds:.1f}x that loop on {core_count} threads"
        )
        print_step_times(job_graph, count)
        print(f"  largest process: {resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e6:.2f} GB")


if __name__ == "__main__":
    main()
