"""Upgrades of checkpoints from format 1, the first release's, in memory as they are read."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from ..schemas.class_names import get_name_key
from ..schemas.migrations import JsonObject

# Each table maps format 1's name to the current one.
HEAD_ARGUMENTS = {
    "wide": "use_neck",
    "centreness": "centerness",
    "first": "first_stage",
    "lexicon": "base_classes",
    "taught": "base_class_count",
    "rivals": "negative_count",
}
CSP_MODULES = {"aside": "shortcut_conv", "onward": "main_conv", "merge": "final_conv"}
# Parts of a head's state-dict keys. A key of the form `parent.name` takes precedence.
HEAD_MODULES = CSP_MODULES | {
    "among": "self_attention",
    "anything": "object_embedding",
    "belief_gain": "zero_shot_scale",
    "blank": "padding_embedding",
    "box": "box_head",
    "branches": "level_heads",
    "centreness": "centerness",
    "content": "query_projection",
    "contrast": "classifier",
    "expand": "output_projection",
    "first": "first_stage",
    "halvings": "downsample_layers",
    "head.mix": "roi_projection",
    "hidden": "mlp",
    "into": "cross_attention",
    "lexicon": "base_classes",
    "likeness": "similarity_projection",
    "log_falloff": "log_distance_decay",
    "mix": "conv",
    "position": "position_projection",
    "presence": "objectness",
    "reduce": "input_projection",
    "refiner.first": "conv1",
    "rivals": "negative_embeddings",
    "second": "conv2",
    "shape": "box_projection",
    "shift": "box_head",
    "taught": "base_embeddings",
    "text_centre": "text_center",
    "vector": "embedding",
}
DARKNET_MODULES = CSP_MODULES | {"network.narrow": "spp_in_conv", "network.merge": "spp_out_conv"}
TRAINING_STATE_PREFIXES = {
    "network/supervisor.gist.": "network/caption_head.ridge_projector.",
    "network/supervisor.": "network/caption_head.",
    "network/wording.vectors": "network/prompt_sampler.prompt_embeddings",
    "network/wording.tower.": "network/prompt_sampler.text_encoder.",
}


def upgrade_checkpoint[Tensor](
    metadata: JsonObject, tensors: Mapping[str, Tensor]
) -> tuple[JsonObject, dict[str, Tensor]]:
    """Upgrade a detector or an LLMDet caption head."""
    if "head" in metadata:
        head, backbone = _upgrade_head_arguments(metadata["head"]), {"model": None, **metadata["backbone"]}
        metadata = {"kind": "dense", **metadata, "head": head, "backbone": backbone}
    if definitions := metadata.get("vocabulary", {}).get("definitions"):
        # Name keys did not fold hyphens. A key that a later one shadows keeps its row in the tensor `defined`.
        last_keys = {get_name_key(key): key for key in definitions}
        new_keys = {key: new_key for new_key, key in last_keys.items()}
        definitions = {new_keys.get(key, f"{key}#shadowed"): text for key, text in definitions.items()}
        metadata = {**metadata, "vocabulary": {**metadata["vocabulary"], "definitions": definitions}}
    return metadata, upgrade_state_dict(tensors)


def upgrade_training_state(tensors: Mapping[str, Any]) -> dict[str, Any]:
    """Upgrade the checkpoint of an unfinished training, which recorded neither its duration nor its skipped steps."""
    upgraded = {"seconds": tensors["step"].new_zeros(()), "skipped_steps": tensors["step"].new_zeros(0)}
    for name, tensor in upgrade_state_dict(tensors).items():
        prefix = next((prefix for prefix in TRAINING_STATE_PREFIXES if name.startswith(prefix)), "")
        upgraded[TRAINING_STATE_PREFIXES.get(prefix, "") + name.removeprefix(prefix)] = tensor
    return upgraded


def _upgrade_head_arguments(arguments: JsonObject) -> JsonObject:
    return {
        HEAD_ARGUMENTS.get(name, name): _upgrade_head_arguments(value) if isinstance(value, dict) else value
        for name, value in arguments.items()
    }


def upgrade_state_dict[Tensor](tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Rename the keys of a checkpoint's weights, or of a training's state, where they start with `network/`."""
    is_darknet = any(".narrow." in key for key in tensors)
    renames: dict[str, Callable[[str], str]] = {
        "head": lambda key: _rename_modules(key, HEAD_MODULES),
        "backbone": lambda key: _rename_modules(key, DARKNET_MODULES) if is_darknet else key,
        "gist": lambda key: re.sub("^gist", "ridge_projector", key),
    }
    upgraded = {}
    for name, tensor in tensors.items():
        prefix, separator, key = name.rpartition("/")
        upgraded[prefix + separator + renames.get(key.partition(".")[0], str)(key)] = tensor
    return upgraded


def _rename_modules(key: str, names: Mapping[str, str]) -> str:
    parts = key.split(".")
    pairs = zip(["", *parts], parts, strict=False)
    return ".".join(names.get(f"{parent}.{part}") or names.get(part, part) for parent, part in pairs)
