"""Downloading and loading models."""

import os
import subprocess
import sys

import transformers as hf

from lexidet.models import hub


def test_a_model_downloads_with_a_very_large_etag_timeout(tmp_path):
    program = "from lexidet.models import hub; hub.get_model_directory('timm/resnet18.a1_in1k')"
    environment = os.environ | {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_ETAG_TIMEOUT": str(10**9)}
    subprocess.run([sys.executable, "-P", "-c", program], env=environment, check=True, timeout=300)
    assert any(tmp_path.rglob("model.safetensors"))


def test_no_model_fetches_kernels_from_the_hub(tiny_grounding_dino):
    assert not hub.load_pretrained(hf.AutoModelForZeroShotObjectDetection, str(tiny_grounding_dino)).train().use_kernels
