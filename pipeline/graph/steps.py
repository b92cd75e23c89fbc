"""The step graph, declared once. Commands, flows, deployments and the dashboard all derive from it."""

from dataclasses import dataclass
from typing import Literal

from ...schemas import rows
from ...schemas.settings import LabelSettings

# Every shard; those of the source, without `--val`; those with images to score; those with human boxes to train on;
# and the source's first shards, which hold `label.sample_images`.
ShardSelector = Literal["all", "source", "validation", "annotated", "sample"]
RUN_SCOPE = "run"  # the scope of a step with one job for the whole run, and that job's shard name
PIXELS = "pixels"  # as a dependency: `ingest`, of whose fingerprint only the set of images counts


@dataclass(frozen=True)
class StepSpec:
    """The declaration of a step. A stage, which is what users name in commands, consists of one or more steps."""

    name: str
    stage: str
    class_path: str  # `module:Class` below `stages/`; imported only where the step runs
    dependencies: tuple[str, ...]  # step names, `rows.LISTING` or `PIXELS`; disabled steps are ignored
    scope: ShardSelector | Literal["run"] = "all"  # the shards that each get a job, or one job for the run
    input_scope: ShardSelector = "source"  # the shards that a job on the whole run reads
    settings: tuple[str, ...] = ()  # the sections and keys that its fingerprint covers
    models: tuple[str, ...] = ()  # the keys that name its models, whose revisions the fingerprint covers too
    inherited_settings: tuple[str, ...] = ()  # those covered through its dependencies; set by `resolve_enabled_steps`
    uses_concepts: bool = False
    pinned: bool = False  # a change of images alone does not make it stale, since every shard depends on it
    publish_directory: str | None = None  # where in the run users find its files
    is_training: bool = False
    uses_remote_server: bool = False  # it only waits on servers, so it runs in the driver's threads
    cpu_only: bool = False  # it runs no model, so it takes one core and no GPU
    reuses_rows: bool = False  # it runs a model on each image separately, so a row outlives changes to other images
    follows: str | None = None  # the step whose job also runs this one's, on the pixels that it has decoded
    shares_gpu: bool = False  # several workers use one GPU by default, so that it is busy while one reads or writes
    stores_paths: bool = False  # its result holds file names: a rename reruns it, but not the steps that read it
    version: int = 1  # raise it when the same inputs and settings should give a new result

    @property
    def settings_section(self) -> str:
        return self.stage.replace("-", "_")


ENCODER_MODELS = ("embed.model",)
DETECTOR_MODELS = ("propose.detectors", "propose.grounders")
LABEL_DEPENDENCIES = (rows.PROPOSE, rows.EMBED, rows.DICTIONARY, rows.MENTIONS)
# All of `label` except its threshold, so that a new threshold fits nothing again.
CALIBRATION_SETTINGS = tuple(f"label.{key}" for key in LabelSettings.model_fields if key != "threshold")
ADAPTATION_SETTINGS = ("label.sample_images", "label.nms_iou", "label.caption_weight", "label.completion")

# fmt: off
ALIGNMENT_KEYS = ("align_steps", "align_batch_size", "fine_grid", "coarse_grid", "min_words", "max_tokens",
                  "learning_rate")

STEPS = (
    StepSpec(rows.INGEST, "ingest", "ingest:IngestStep", (rows.LISTING,),
             cpu_only=True, stores_paths=True),
    StepSpec(rows.DICTIONARY, "dictionary", "dictionary.build:DictionaryStep", (rows.INGEST,), RUN_SCOPE,
             settings=("dictionary", "embed.precision"), models=(*ENCODER_MODELS, "propose.detectors"),
             uses_concepts=True, pinned=True, version=3),
    StepSpec(rows.MENTIONS, "dictionary", "dictionary.mentions:MentionsStep", (rows.INGEST, rows.DICTIONARY),
             settings=("dictionary.vocabularies", "dictionary.wordnet", "select.filters_images"), reuses_rows=True),
    StepSpec(rows.RPN, "train-rpn", "training.steps.train_rpn:TrainRpnStep", (rows.INGEST,), RUN_SCOPE, "annotated",
             settings=("train_rpn",), models=("train_rpn.model",), pinned=True, is_training=True, version=2),
    StepSpec(rows.PROPOSE, "propose", "labelling.propose:ProposeStep", (PIXELS, rows.RPN),
             settings=("propose",), models=("propose.model",), reuses_rows=True, shares_gpu=True),
    StepSpec(rows.EMBED, "embed", "labelling.embed:EmbedStep", (PIXELS, rows.PROPOSE),
             settings=("embed",), models=ENCODER_MODELS, reuses_rows=True, follows=rows.PROPOSE, shares_gpu=True),
    StepSpec(rows.ADAPT, "label", "labelling.fused.adapt:AdaptStep",
             (PIXELS, *LABEL_DEPENDENCIES), RUN_SCOPE, "sample",
             settings=ADAPTATION_SETTINGS, publish_directory="report", cpu_only=True),
    StepSpec(rows.FUSE, "label", "labelling.fused.fuse:FuseStep", (PIXELS, *LABEL_DEPENDENCIES, rows.ADAPT),
             cpu_only=True),
    StepSpec(rows.CALIBRATE, "label", "labelling.calibrate:CalibrateStep",
             (rows.INGEST, *LABEL_DEPENDENCIES), RUN_SCOPE, "annotated",
             settings=CALIBRATION_SETTINGS, publish_directory="report", cpu_only=True, version=6),
    StepSpec(rows.LABEL, "label", "labelling.label:LabelStep", (*LABEL_DEPENDENCIES, rows.CALIBRATE),
             settings=("label",), cpu_only=True, version=2),
    StepSpec(rows.GROUNDER, "train-grounder", "training.steps.train_grounder:TrainGrounderStep",
             (rows.INGEST, rows.DICTIONARY, rows.RPN, rows.LABEL), RUN_SCOPE,
             settings=("train_grounder", "dictionary", "train_rpn", "propose", "embed", "label"),
             models=("train_grounder.model", *ENCODER_MODELS),
             uses_concepts=True, pinned=True, publish_directory="grounder", is_training=True),
    StepSpec(rows.GROUND, "ground", "labelling.ground:GroundStep", (PIXELS, rows.DICTIONARY, rows.MENTIONS),
             settings=("ground", "embed"), models=("ground.model", *ENCODER_MODELS), reuses_rows=True),
    StepSpec(rows.CAPTION, "caption", "captioning.generate:CaptionStep", (PIXELS,), "source",
             settings=("caption",), models=("caption.model",), reuses_rows=True),
    StepSpec(rows.POSTPROCESS_CAPTIONS, "caption", "captioning.postprocess:PostprocessCaptionsStep",
             (PIXELS, rows.CAPTION), "source",
             settings=("caption.remove_speculation", "caption.similarity", "embed.precision"), models=ENCODER_MODELS,
             reuses_rows=True),
    StepSpec(rows.SELECT, "select", "labelling.select:SelectStep", (rows.INGEST, rows.LABEL, rows.GROUND), "source",
             settings=("select",), cpu_only=True, version=2),
    StepSpec(rows.SHARD, "shard", "shard:ShardStep",
             (rows.INGEST, rows.SELECT, rows.CAPTION, rows.POSTPROCESS_CAPTIONS), "source",
             publish_directory="dataset", cpu_only=True, stores_paths=True, version=3),
    StepSpec(rows.INDEX, "shard", "shard:IndexStep", (rows.SHARD,), RUN_SCOPE,
             publish_directory="dataset", cpu_only=True, stores_paths=True, version=2),
    StepSpec(rows.ALIGN, "train", "training.steps.train_llmdet:LlmdetAlignStep",
             (rows.SHARD, rows.DICTIONARY), RUN_SCOPE,
             settings=("train", *(f"llmdet.{key}" for key in ALIGNMENT_KEYS)), is_training=True),
    StepSpec(rows.TRAIN, "train", "training.steps.train:TrainStep", (rows.SHARD, rows.DICTIONARY), RUN_SCOPE,
             settings=("train",), models=("train.model", "train.start_from"),
             publish_directory="detector", is_training=True, version=2),
    StepSpec(rows.MINE, "train", "labelling.mine:MineStep", (rows.SHARD, rows.DICTIONARY, rows.TRAIN), "source"),
    StepSpec(rows.DETECT, "evaluate", "evaluation.predict:DetectStep", (rows.INGEST, rows.TRAIN), "validation",
             settings=("llmdet.detector",), reuses_rows=True),
    StepSpec(rows.LIST_BASE_CLASSES, "evaluate", "evaluation.base_classes:ListBaseClassesStep",
             (rows.INGEST,), RUN_SCOPE, "annotated",
             cpu_only=True),
    StepSpec(rows.BENCHMARK_LATENCY, "evaluate", "evaluation.latency:BenchmarkLatencyStep",
             (rows.INGEST, rows.PROPOSE, rows.EMBED, rows.FUSE, rows.LABEL, rows.GROUND, rows.TRAIN), "validation"),
    StepSpec(rows.PREDICT_PREVIOUS_CLASSES, "evaluate", "evaluation.forgetting:PredictPreviousClassesStep",
             (rows.INGEST, rows.TRAIN), "validation",
             reuses_rows=True),
    StepSpec(rows.EVALUATE, "evaluate", "evaluation.evaluate:EvaluateStep",
             (rows.INGEST, rows.LABEL, rows.GROUND, rows.DETECT, rows.LIST_BASE_CLASSES, rows.BENCHMARK_LATENCY,
              rows.PREDICT_PREVIOUS_CLASSES), RUN_SCOPE, "validation",
             settings=("evaluate",), publish_directory="report", cpu_only=True, version=4),
)
# fmt: on
STAGES = tuple(dict.fromkeys(step.stage for step in STEPS))
# Every setting that names a model. `resolve_enabled_steps` gives the last four to the steps that load them.
MODEL_SETTINGS = (
    *dict.fromkeys(key for step in STEPS for key in step.models),
    "propose.grounders",
    "select.mask_model",
    "llmdet.model",
    "llmdet.detector",
)
