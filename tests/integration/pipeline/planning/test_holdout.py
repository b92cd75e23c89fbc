import shutil

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from PIL import ImageEnhance, ImageOps

from lexidet.pipeline.planning.holdout import HELD_OUT, TRAINED_ON, select_holdout
from lexidet.pipeline.planning.perceptual_hash import HASH_LENGTH, PerceptualHashIndex

from ....support.annotation_builders import make_image, write_images


def list_held_out_names(rows):
    return {name for name, row in rows.items() if row["split"] == "val"}


def test_near_duplicates_are_kept_in_one_split(tmp_path, ingest):
    root = write_images(tmp_path / "in", [f"{index}/original.png" for index in range(20)])
    for index in range(20):
        original = make_image(index)
        original.resize((50, 38)).save(root / f"{index}/small.jpg", quality=40)
        ImageOps.mirror(ImageEnhance.Brightness(original).enhance(1.1)).save(root / f"{index}/mirrored.webp")
    rows = ingest(root, "cat", holdout=0.3)
    assert [row["status"] for row in rows.values()] == ["kept"] * 60
    assert (len(list_held_out_names(rows)), len({name.split("/")[0] for name in list_held_out_names(rows)})) == (18, 6)


def test_a_split_is_stable_when_images_are_added(tmp_path, ingest, executed_jobs):
    root = write_images(tmp_path / "in", [f"{index}.png" for index in range(30)])
    before = list_held_out_names(ingest(root, "cat"))
    assert (
        len(before) == 3
        and list_held_out_names(ingest(shutil.copytree(root, tmp_path / "moved"), "cat", "samples")) == before
    )
    for index in range(30):
        make_image(index).save(root / f"{index}.jpg")
    write_images(root, [f"new{index}.png" for index in range(40)], 100)
    after = list_held_out_names(ingest(root, "cat"))
    assert {name for name in after if "new" not in name} == before | {name[:-3] + "jpg" for name in before}
    executed_jobs.clear()
    assert len(after) == 10 and list_held_out_names(ingest(root, "cat")) == after and not executed_jobs


def test_a_split_by_folder_holds_out_whole_directories(tmp_path, ingest):
    root = write_images(tmp_path / "in", [f"day{index % 4}/{index}.png" for index in range(24)])
    held_out = list_held_out_names(ingest(root, "cat", group_by="folder"))
    assert len(held_out) == 6 and len({name.split("/")[0] for name in held_out}) == 1
    assert not list_held_out_names(ingest(root / "day0", "cat", "one", group_by="folder"))
    assert "Only 0 of 1 images could be held out" in ingest.result.notes[-1]


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 9), st.integers(0, 2)), min_size=1), st.data())
def test_a_holdout_keeps_groups_together_leaves_training_images_and_is_idempotent(images, data):
    lengths, directory_ids, previous_splits = np.array(images).T
    hash_index = PerceptualHashIndex(
        np.where(np.arange(HASH_LENGTH) < lengths[:, None], 9, -9).astype(np.int8)
    )  # chains of near duplicates
    directory_ids = data.draw(st.sampled_from([None, True])) and directory_ids
    count = data.draw(st.integers(0, len(images) - 1))
    held_out = select_holdout(count, previous_splits, hash_index, directory_ids, keep_splits=False)
    assert not held_out.all()
    for image in np.flatnonzero(held_out):
        assert held_out[hash_index.match_near_duplicates(hash_index.vectors[image])].all() and (
            directory_ids is None or held_out[directory_ids == directory_ids[image]].all()
        )
    assert (
        select_holdout(count, np.where(held_out, HELD_OUT, TRAINED_ON), hash_index, directory_ids, keep_splits=True)
        == held_out
    ).all()
