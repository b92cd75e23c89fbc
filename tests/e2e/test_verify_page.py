"""The Verify and Mistakes pages, through headless Chromium."""

import json
import shutil

import pytest
from playwright.sync_api import expect

import lexidet
from lexidet.schemas.corrections import read_corrections

MARKUP = '<img src=x onerror="document.title=1"> \'{{7*7}}'


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory, sample_image_directory, fused_settings, use_local_executor, write_coco):
    (photos := tmp_path_factory.mktemp("verify") / "photos").mkdir()
    names = ("astronaut.png", "camera.png", "chelsea.png", "coffee.png", "motorcycle_left.png", "rocket.jpg")
    for name in names:
        shutil.copy(sample_image_directory / name, photos / f"{MARKUP} {name}")
    write_coco(photos / "boxes.json", photos, {f"{MARKUP} {name}": [("cup", [20, 20, 300, 250])] for name in names[:2]})
    with use_local_executor():
        lexidet.run(photos, photos.parent / "run", [MARKUP, "cat", "cup"], until="label", settings=fused_settings)
    return photos.parent / "run"


def test_verdicts_by_keyboard_and_in_bulk_are_saved_undone_and_learned_from(page, run_directory):
    def press_and_expect(key, index, verdict):
        page.keyboard.press(key)
        expect(tiles.nth(index)).to_have_attribute("data-verdict", verdict)

    def read_labels():
        """Return the stored label of each box of the first page that has a verdict, by its index."""
        return {
            boxes.index({"image_id": image_id, "name": verdict.name, "xyxy": list(verdict.xyxy)}): verdict.label
            for image_id, correction in read_corrections(run_directory).items()
            for verdict in correction.verdicts
            if not verdict.withdrawn
        }

    page.goto("/verify")
    tiles, counts = page.locator(".tile"), page.locator("#estimates tbody tr").first.locator("td")
    expect(page.locator("h1")).to_contain_text(MARKUP)
    boxes = [json.loads(tile.get_attribute("data-box")) for tile in tiles.all()]
    assert len(boxes) > 8 and counts.all_inner_texts()[1:] == ["–", "0", "0"]
    press_and_expect("a", 0, "accepted")
    press_and_expect("r", 1, "rejected")
    press_and_expect("2", 2, "reassigned")
    page.keyboard.press("c")
    page.keyboard.type("no such class\n")
    expect(page.locator("#save-error")).to_contain_text("'no such class' is not a class")
    page.keyboard.press("ArrowLeft")
    page.keyboard.press("c")
    page.keyboard.type("cup")
    press_and_expect("Enter", 3, "reassigned")
    assert read_labels() == {0: MARKUP, 1: None, 2: "cat", 3: "cup"}

    tiles.first.get_by_label("Reject").click()
    expect(tiles.first).to_have_attribute("data-verdict", "rejected")
    press_and_expect("u", 0, "accepted")
    page.keyboard.press(" ")
    expect(page.locator("#photo img")).not_to_have_js_property("naturalWidth", 0)
    expect(page.locator("#photo p")).to_contain_text(MARKUP)
    page.keyboard.press(" ")
    expect(page.locator("#photo")).to_be_hidden()

    press_and_expect("Shift+R", -1, "rejected")
    assert len(read_labels()) == len(boxes) and read_labels()[0] == MARKUP
    page.keyboard.press("Enter")
    expect(counts.last).to_have_text(str(len(boxes) - 1))
    assert not any(json.loads(tile.get_attribute("data-box")) in boxes for tile in tiles.all())
    page.wait_for_load_state()
    page.keyboard.press("u")  # the previous page's bulk action
    expect(counts.last).to_have_text("3")
    assert read_labels() == {0: MARKUP, 1: None, 2: "cat", 3: "cup"} and page.title() != "1"


def test_saving_needs_the_token_of_the_page(server):
    assert server.post("/verdicts", content="[]").status_code == 403
    assert server.get("/verify?concept=dog").status_code == 404


def test_mistakes_page_lists_the_same_boxes_as_python(page, run_directory, use_local_executor):
    with use_local_executor():
        lexidet.resume(run_directory, until="label", quiet=True)
    mistakes = lexidet.find_mistakes(run_directory, 24)
    page.goto("/mistakes")
    assert mistakes
    expect(page.locator("#mistakes .tile-caption span")).to_contain_text([mistake.kind for mistake in mistakes])
