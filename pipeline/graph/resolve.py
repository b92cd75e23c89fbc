"""Adapt the declared graph to a run's settings and sources, and query its dependencies."""

from collections.abc import Iterable
from dataclasses import replace

from ...schemas import rows
from ...schemas.errors import LexidetError
from ...schemas.settings import DARKNET_BACKBONES, CaptionSettings, LlmdetSettings, Settings
from ...schemas.settings.cluster import ALL_STAGES, PER_STAGE_SETTINGS
from ..planning.plan import SourceContents
from .steps import DETECTOR_MODELS, PIXELS, STAGES, STEPS, StepSpec

type Steps = dict[str, StepSpec]  # by name, in execution order

INITIAL_STEP_BY_HEAD = {"two-stage": rows.RPN, "query": rows.GROUNDER, "atss": rows.RPN}  # whose weights it starts from
REGION_EMBEDDING_SETTINGS = ("embed.size", "embed.views", "embed.view_gain", "embed.view_size")


def trains_supervised_grounder(settings: Settings, contents: SourceContents) -> bool:
    """Return whether `train-grounder` trains a closed-set detector on the human boxes, in place of DECOLA's."""
    needs_query_head = settings.train.enabled and not settings.llmdet.detector and settings.train.head == "query"
    is_automatic = settings.train_grounder.enabled is None and settings.ground.enabled and settings.ground.model is None
    # A run that trains a proposer already has such a model among its labellers.
    has_other_use = needs_query_head or settings.train_rpn.enabled or not settings.label.fit_images
    return is_automatic and settings.propose.has_detectors and contents.annotation_level > 0 and not has_other_use


def resolve_enabled_steps(settings: Settings, contents: SourceContents) -> Steps:
    """Return the steps that a run uses, with the dependencies, settings and models that they have in it."""
    mines_generated_captions = not contents.has_classes and not contents.has_texts
    head = settings.train.head if settings.train.enabled and not settings.llmdet.detector else None
    trains_grounder = settings.ground.enabled and settings.ground.model is None
    is_supervised = trains_supervised_grounder(settings, contents)
    if (allows_grounder := settings.train_grounder.enabled) is None:
        allows_grounder = head == "query" or not settings.propose.has_detectors or is_supervised
    is_enabled: dict[str, bool] = {
        rows.MENTIONS: contents.has_texts or mines_generated_captions,
        rows.RPN: settings.train_rpn.enabled,
        rows.ADAPT: settings.propose.has_detectors,
        rows.FUSE: settings.propose.has_detectors,
        rows.CALIBRATE: contents.has_boxes and settings.label.fit_images > 0,
        rows.GROUNDER: allows_grounder and (trains_grounder or head == "query"),
        rows.GROUND: settings.ground.enabled and (allows_grounder or not trains_grounder),
        rows.CAPTION: settings.caption.enabled,
        rows.POSTPROCESS_CAPTIONS: settings.caption.enabled,
        rows.ALIGN: settings.train.enabled and settings.llmdet.has_alignment_step,
        rows.TRAIN: settings.train.enabled,
        rows.MINE: head == "two-stage" and settings.mining.online and settings.train.pseudo_labels,
        rows.DETECT: settings.train.enabled,
        rows.BENCHMARK_LATENCY: head is not None,
        rows.PREDICT_PREVIOUS_CLASSES: settings.train.enabled and settings.train.start_from is not None,
        rows.LIST_BASE_CLASSES: contents.has_boxes and settings.evaluate.novel is None,
    }
    steps = {step.name: step for step in STEPS if is_enabled.get(step.name, True)}
    if contents.has_classes:
        steps[rows.DICTIONARY] = replace(steps[rows.DICTIONARY], dependencies=())
    if contents.has_examples:
        dictionary = steps[rows.DICTIONARY]
        steps[rows.DICTIONARY] = replace(dictionary, settings=dictionary.settings + REGION_EMBEDDING_SETTINGS)
    if rows.MENTIONS in steps and not settings.select.filters_images:
        steps[rows.MENTIONS] = replace(steps[rows.MENTIONS], cpu_only=True)
    if rows.RPN in steps:
        steps[rows.PROPOSE] = replace(steps[rows.PROPOSE], models=())
    if settings.propose.has_detectors:
        _configure_detectors(steps, settings)
    if is_supervised:
        _configure_supervised_grounder(steps)
    elif rows.GROUND in steps and (trains_grounder or contents.is_native_detector):
        _configure_native_grounder(steps, trains_grounder)
    if settings.select.masks:
        steps[rows.SELECT] = replace(
            steps[rows.SELECT],
            class_path="labelling.segment:SegmentStep",
            models=("select.mask_model",),
            cpu_only=False,
            reuses_rows=True,
        )
    if head:
        _configure_head(steps, settings, head)
    if rows.TRAIN in steps and settings.llmdet.enabled:
        _configure_llmdet(steps, settings.llmdet)
    if settings.evaluate.split == "test":
        scored_steps = [step for step in steps.values() if step.scope == "validation"]
        steps |= {step.name: replace(step, settings=(*step.settings, "evaluate.split")) for step in scored_steps}
    if rows.CAPTION in steps:
        steps = _configure_captioning(steps, settings.caption, mines_generated_captions)
    for name, step in steps.items():
        inherited = (
            path
            for dependency in list_dependencies(step, steps)
            for path in (*dependency.settings, *dependency.models, *dependency.inherited_settings)
        )
        steps[name] = replace(step, inherited_settings=tuple(dict.fromkeys(inherited)))
    return steps


def _configure_detectors(steps: Steps, settings: Settings) -> None:
    propose, dictionary = steps[rows.PROPOSE], steps[rows.DICTIONARY]
    dependencies = propose.dependencies + ((rows.DICTIONARY,) if settings.propose.grounders else ())
    steps[rows.PROPOSE] = replace(propose, dependencies=dependencies, models=propose.models + DETECTOR_MODELS)
    steps[rows.DICTIONARY] = replace(dictionary, settings=(*dictionary.settings, "propose.precision"))
    label, fused_steps = steps[rows.LABEL], (rows.ADAPT, rows.FUSE)
    steps[rows.LABEL] = replace(
        label, class_path="labelling.fused.label:FusedLabelStep", dependencies=(*fused_steps, rows.CALIBRATE)
    )
    if calibrate := steps.get(rows.CALIBRATE):
        steps[rows.CALIBRATE] = replace(
            calibrate,
            class_path="labelling.fused.learning.calibrate:FusedCalibrateStep",
            dependencies=(rows.INGEST, *fused_steps),
        )


def _configure_supervised_grounder(steps: Steps) -> None:
    """Neither step reads the labels, so new verdicts and thresholds run neither again."""
    steps[rows.GROUNDER] = replace(
        steps[rows.GROUNDER],
        class_path="training.steps.train_supervised:TrainSupervisedStep",
        dependencies=(rows.INGEST, rows.ADAPT, rows.FUSE),
        input_scope="annotated",
        settings=("train_grounder", "label.fit_images"),
        models=("train_grounder.model",),
        uses_concepts=False,
        publish_directory=None,
    )
    steps[rows.GROUND] = replace(
        steps[rows.GROUND],
        class_path="labelling.supervised.ground:SupervisedGroundStep",
        dependencies=(PIXELS, rows.GROUNDER),
        settings=("ground",),
        models=(),
    )


def _configure_native_grounder(steps: Steps, is_trained_here: bool) -> None:
    """A grounder that Lexidet trained looks for the encoder's candidate classes, and is weighted in fusion."""
    ground, evaluate = steps[rows.GROUND], steps[rows.EVALUATE]
    dependencies = (rows.LABEL, rows.GROUNDER) if is_trained_here else (rows.LABEL,)
    models = () if is_trained_here else ("ground.model",)
    steps[rows.GROUND] = replace(
        ground, dependencies=ground.dependencies + dependencies, settings=("ground",), models=models
    )
    steps[rows.EVALUATE] = replace(evaluate, settings=(*evaluate.settings, "select"))


def _configure_head(steps: Steps, settings: Settings, head: str) -> None:
    train = steps[rows.TRAIN]
    steps[rows.TRAIN] = replace(
        train,
        dependencies=train.dependencies + ((INITIAL_STEP_BY_HEAD[head],) if head in INITIAL_STEP_BY_HEAD else ()),
        settings=train.settings + (("mining",) if head == "two-stage" else ()),
        models=tuple(key for key in train.models if settings.get_value(key) not in (None, *DARKNET_BACKBONES)),
    )


def _configure_llmdet(steps: Steps, llmdet: LlmdetSettings) -> None:
    train = steps[rows.TRAIN]
    if llmdet.detector:
        module, align_class, train_class, models = (
            "fine_tune",
            "FineTuneAlignStep",
            "FineTuneStep",
            ("llmdet.detector",),
        )
    else:
        module, align_class, train_class, models = "train_llmdet", "LlmdetAlignStep", "LlmdetTrainStep", train.models
    models += ("llmdet.model",) if llmdet.has_caption_loss else ()
    steps[rows.TRAIN] = replace(
        train,
        class_path=f"training.steps.{module}:{train_class}",
        dependencies=(*train.dependencies, rows.ALIGN),
        settings=(*train.settings, "llmdet"),
        models=models,
    )
    if align := steps.get(rows.ALIGN):
        class_path = f"training.steps.{module}:{align_class}"
        steps[rows.ALIGN] = replace(align, class_path=class_path, dependencies=train.dependencies, models=models)


def _configure_captioning(steps: Steps, settings: CaptionSettings, mines_generated_captions: bool) -> Steps:
    caption, postprocess = steps[rows.CAPTION], steps[rows.POSTPROCESS_CAPTIONS]
    caption = replace(caption, uses_remote_server=bool(settings.servers or settings.vllm))
    if settings.servers:  # they hold the model, which may be too large to download here
        caption = replace(caption, models=())
    if settings.use_existing:
        caption = replace(caption, dependencies=(rows.INGEST,))
    if not settings.similarity:
        postprocess = replace(postprocess, settings=("caption.remove_speculation",), models=(), cpu_only=True)
    if mines_generated_captions:
        caption, postprocess = replace(caption, scope="all"), replace(postprocess, scope="all")
        for name in (rows.DICTIONARY, rows.MENTIONS):
            steps[name] = replace(steps[name], dependencies=(*steps[name].dependencies, rows.POSTPROCESS_CAPTIONS))
    steps |= {caption.name: caption, postprocess.name: postprocess}
    # A vLLM server that the run starts fills the GPU, so captioning finishes before any other model is loaded.
    is_first = mines_generated_captions or settings.vllm
    leading_names = (rows.INGEST, rows.CAPTION, rows.POSTPROCESS_CAPTIONS) if is_first else ()
    return {name: steps[name] for name in (*leading_names, *steps)}


def validate_step_settings(settings: Settings, steps: Steps) -> None:
    """Raise for settings that are valid one by one, but not together for these `steps`."""
    for setting in PER_STAGE_SETTINGS:
        for name in settings.get_value(setting).keys() - {ALL_STAGES, *(step.settings_section for step in STEPS)}:
            raise LexidetError(f"{setting} names an unknown stage, {name}; the stages are {', '.join(STAGES)}")
    if not (settings.propose.model or settings.propose.has_detectors or settings.train_rpn.enabled):
        raise LexidetError("propose has no model; set propose.detectors, propose.grounders or propose.model")
    train, llmdet = settings.train, settings.llmdet
    if rows.TRAIN in steps and llmdet.detector:
        if train.start_from or not train.pseudo_labels:
            raise LexidetError("llmdet.detector needs train.start_from=null and train.pseudo_labels=true")
    elif rows.TRAIN in steps:
        if llmdet.enabled and train.head != "query":
            raise LexidetError("llmdet.enabled needs --set train.head=query, or a model as llmdet.detector")
        if initial_step := INITIAL_STEP_BY_HEAD.get(train.head):
            stage = next(step.stage for step in STEPS if step.name == initial_step)
            if initial_step not in steps:
                raise LexidetError(f"train.head={train.head} needs --set {stage}.enabled=true")
            _require_same_backbone(settings, steps[rows.TRAIN], steps[initial_step])
    if steps.keys() >= {rows.GROUNDER, rows.RPN}:
        _require_same_backbone(settings, steps[rows.GROUNDER], steps[rows.RPN])


def _require_same_backbone(settings: Settings, step: StepSpec, initial_step: StepSpec) -> None:
    if len({settings.get_value(f"{spec.settings_section}.model") for spec in (step, initial_step)}) > 1:
        stage, initial_stage = step.stage, initial_step.stage
        raise LexidetError(f"{stage} starts from {initial_stage}, so {stage}.model must equal {initial_stage}.model")


def get_primary_step(steps: list[StepSpec]) -> StepSpec:
    """Return the step whose counts represent the stage of `steps`: the one with its name, or else the first."""
    return next((step for step in steps if step.name == step.stage), steps[0])


def list_dependencies(step: StepSpec, steps: Steps) -> list[StepSpec]:
    names = (rows.INGEST if dependency == PIXELS else dependency for dependency in step.dependencies)
    return [steps[name] for name in names if name in steps]


def list_required_steps(stage: str | None, steps: Steps) -> list[StepSpec]:
    """Return the steps of `stage` and all that they depend on, in order; or every step if `stage` is None."""
    if stage is None:
        return list(steps.values())
    if stage not in STAGES:
        raise LexidetError(f"unknown stage {stage}; the stages are {', '.join(STAGES)}")
    requested_steps = {step for step in steps.values() if step.stage == stage}
    if not requested_steps:
        hint = "; it and ground need each other, unless ground.model is set" if "ground" in stage else ""
        raise LexidetError(f"stage {stage} is disabled; add --set {stage}.enabled=true{hint}")
    return expand_dependencies(requested_steps, steps)


def expand_dependencies(target_steps: Iterable[StepSpec], steps: Steps) -> list[StepSpec]:
    required_steps = set(target_steps)
    for step in reversed(steps.values()):
        if step in required_steps:
            required_steps.update(list_dependencies(step, steps))
    return [step for step in steps.values() if step in required_steps]
