import torch

from lexidet.models.llmdet.ridge_projector import RidgeProjector


def test_word_embeddings_are_recovered_from_low_variance_features_whose_mean_drifts():
    torch.manual_seed(0)
    projector, true_projection = RidgeProjector(8, 16, 0.1), torch.linalg.qr(torch.randn(16, 8))[0].T
    assert not projector(torch.randn(3, 8))[1].any()
    for mean in torch.randn(2, 8):
        for deviations in torch.randn(120, 100, 8):
            projector.update_moments(mean + 0.1 * deviations, deviations @ true_projection + 5)
        deviations = torch.randn(500, 8)
        _, word_embeddings = projector(mean + 0.1 * deviations)
        assert torch.cosine_similarity(word_embeddings, deviations @ true_projection).min() > 0.95
        assert 0.09 < word_embeddings.std() < 0.11
