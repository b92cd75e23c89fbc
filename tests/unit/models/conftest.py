import pytest
from PIL import Image


@pytest.fixture(scope="module")
def coffee_image(sample_image_directory):
    return Image.open(sample_image_directory / "coffee.png")
