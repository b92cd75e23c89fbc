"""Image-text models from open_clip."""

from typing import Any

import torch
from torch import Tensor, nn

from ...schemas.errors import LexidetError
from .. import hub
from ..runtime.inference import ImageNormalization
from .base import ENCODERS, DualEncoder, PatchEncoder


@ENCODERS.register("open_clip")
class OpenClipEncoder(DualEncoder):
    def __init__(self, model: str, device: torch.device, dtype: torch.dtype, matmul_dtype: torch.dtype) -> None:
        import open_clip

        directory = hub.get_model_directory(model)
        # Without this file, open_clip only logs a warning and continues with random weights.
        if not (directory / "open_clip_model.safetensors").exists():
            raise LexidetError(f"cannot load {model}: it has no open_clip_model.safetensors")
        location = f"local-dir:{directory}"  # the directory's config selects the GELU variant
        self.device = device
        self.network: Any = open_clip.create_model(location, require_pretrained=True)
        self.network.eval().requires_grad_(False).to(device, dtype)
        self.tokenizer: Any = open_clip.get_tokenizer(location)
        config = self.network.visual.preprocess_cfg
        self.image_size = config["size"] if isinstance(config["size"], int) else config["size"][0]
        self.normalization = ImageNormalization(tuple(config["mean"]), tuple(config["std"]))
        self.patch_encoder = _build_patch_encoder(self.network.visual)

    def embed_texts(self, texts: list[str]) -> Tensor:
        return self.network.encode_text(self.tokenizer(texts).to(self.device))

    def embed_images(self, pixels: Tensor) -> Tensor:
        return self.network.encode_image(pixels)


def _build_patch_encoder(visual: Any) -> PatchEncoder | None:
    """Return None unless `visual` is a SigLIP: attention pooling, no class token and no projection head."""
    trunk: Any = getattr(visual, "trunk", None)
    head: Any = getattr(trunk, "attn_pool", None)
    if not (trunk and head) or getattr(trunk, "num_prefix_tokens", 1) != 0 or list(visual.head.parameters()):
        return None
    width = trunk.embed_dim
    return PatchEncoder(
        trunk.patch_embed.proj,
        trunk.pos_embed[0],
        [trunk.norm_pre, trunk.blocks, trunk.norm],
        (head.kv.weight[width:], head.kv.bias[width:]),
        head.proj,
        nn.Sequential(head.norm, head.mlp),
    )
