"""The pretrained proposers."""

import numpy as np
import torch
import transformers as hf
from PIL import Image
from scipy import ndimage
from torchvision.ops import box_iou

from lexidet.models import hub
from lexidet.models.proposers.base import load_proposer
from lexidet.models.proposers.detr import DetrProposer
from lexidet.models.runtime.views import resize_views, to_view
from lexidet.schemas.settings import ProposeSettings


def test_the_fused_detr_equals_the_reference(coffee_image):
    proposer = DetrProposer("facebook/detr-resnet-50", 320, "fp32")
    view = to_view(coffee_image, proposer.device)
    reference = hub.load_pretrained(hf.AutoModelForObjectDetection, "facebook/detr-resnet-50")(
        proposer.normalization(resize_views([view], (384, 288)), torch.device("cpu"), torch.float32)
    )
    assert torch.allclose(proposer.propose_batch([view])[0][1], 1 - reference.logits[0].softmax(-1)[:, -1], atol=2e-3)


def test_region_growing_finds_most_coins(sample_image_directory):
    coins = Image.open(sample_image_directory / "coins.png")
    blobs = ndimage.label(ndimage.binary_opening(ndimage.binary_fill_holes(np.asarray(coins) > 120), iterations=5))[0]
    ground_truth = torch.tensor([[x.start, y.start, x.stop, y.stop] for y, x in ndimage.find_objects(blobs)])
    proposer = load_proposer("facebook/dinov2-small", ProposeSettings(size=448, precision="fp32"))
    ((boxes, _),) = proposer.propose_batch([to_view(coins.convert("RGB"), proposer.backbone.device)])
    assert (box_iou(ground_truth / torch.tensor(coins.size * 2), boxes[:50]).amax(1) > 0.5).sum() >= 18  # of 24
