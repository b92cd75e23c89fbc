"""Query selection, and the independence of classes and queries in each head."""

import pytest
import torch

from lexidet.models.heads.dense import DenseHead
from lexidet.models.heads.postprocess import FeatureMaps
from lexidet.models.heads.query import QueryHead, select_queries
from lexidet.models.heads.two_stage import TwoStageHead

from ....support.model_inputs import SynchronizationCounter

DENSE_ARGUMENTS = {"channels": 8, "width": 32, "blocks": 1, "text_width": 6, "use_neck": True}
BASE_CLASS_ARGUMENTS = {"base_class_count": 2, "negative_count": 5, "text_width": 6}


def perturb_weights(head):
    """Add noise to all weights: those initialized to zero would hide a dependence between queries."""
    for tensor in head.state_dict().values():
        tensor += 0.1 * torch.randn_like(tensor)
    return head.eval()


def test_each_class_selects_its_own_distinct_cells():
    boxes = torch.tensor([[[0, 0, 0.5, 0.5], [0, 0, 0.5, 0.52], [0.5, 0.5, 1, 1], [0, 0.5, 0.5, 1]]])
    cell_indices, query_boxes = select_queries(boxes, torch.tensor([[[4.0, 3, 2, 1], [1, 3, 2, 4]]]), 2)
    assert cell_indices.tolist() == [[[0, 2], [3, 1]]] and query_boxes.equal(boxes[0, cell_indices])


EACH_HEAD = pytest.mark.parametrize(
    "build_head",
    [
        lambda: QueryHead(DENSE_ARGUMENTS, BASE_CLASS_ARGUMENTS, 2, 4, conditioned=True, aligned=True),
        lambda: QueryHead(DENSE_ARGUMENTS, BASE_CLASS_ARGUMENTS, 2, 4, conditioned=True, aligned=False),
        lambda: QueryHead(DENSE_ARGUMENTS, BASE_CLASS_ARGUMENTS, 2, 4, conditioned=False, aligned=True),
        lambda: TwoStageHead(DENSE_ARGUMENTS | {"text_width": 1}, BASE_CLASS_ARGUMENTS, 0.3),
        lambda: DenseHead(**DENSE_ARGUMENTS, open_world=True),
    ],
)


@EACH_HEAD
@torch.no_grad()
def test_a_batch_gives_each_image_its_own_detections_with_few_synchronizations(build_head):
    torch.manual_seed(0)
    head, text_embeddings = perturb_weights(build_head()), torch.nn.functional.normalize(torch.randn(3, 6))
    feature_maps, counts = FeatureMaps(torch.randn(4, 7, 7, 8), torch.randn(4, 4, 4, 6)), []
    for indices in ([0, 1], [0, 1, 2, 3]):
        with SynchronizationCounter() as counter:
            batch = head.predict_detections(feature_maps.select_images(indices), text_embeddings, 0)
        counts.append(counter.count)
    assert 0 < counts[0] == counts[1]
    for index, detections in enumerate(batch):
        (expected,) = head.predict_detections(feature_maps.select_images([index]), text_embeddings, 0)
        torch.testing.assert_close(detections[:2], expected[:2], atol=1e-4, rtol=1e-3)


@EACH_HEAD
@torch.no_grad()
def test_detections_of_a_class_are_independent_of_the_other_classes(build_head):
    torch.manual_seed(0)
    head, text_embeddings = perturb_weights(build_head()), torch.nn.functional.normalize(torch.randn(5, 6))
    feature_maps = FeatureMaps(torch.randn(1, 7, 7, 8), torch.randn(1, 4, 4, 6))
    single_class, all_classes = (
        head.predict_detections(feature_maps, text_embeddings[3:4], 0)[0],
        head.predict_detections(feature_maps, text_embeddings, 0)[0],
    )
    all_classes = all_classes.select_rows(all_classes.label == 3)
    assert len(single_class.score) > 1
    torch.testing.assert_close(single_class[:2], all_classes[:2], atol=1e-4, rtol=1e-3)


@torch.no_grad()
def test_denoising_queries_do_not_affect_the_other_queries():
    torch.manual_seed(0)
    head, feature_maps = (
        perturb_weights(QueryHead(DENSE_ARGUMENTS, BASE_CLASS_ARGUMENTS, 2, 4, True, False)),
        FeatureMaps(torch.randn(2, 8, 8, 8)),
    )
    text_embeddings, noised_boxes = torch.randn(2, 3, 6), torch.tensor([0.1, 0.2, 0.6, 0.7]).expand(2, 3, 2, 4)
    torch.testing.assert_close(
        head(feature_maps, text_embeddings, True).logits[-1],
        head(feature_maps, text_embeddings, True, noised_boxes).logits[-1][:, :, :4],
    )
