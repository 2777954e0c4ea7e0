"""Every change that we make to a host's classes and modules, as one table. `patching.py` applies it."""

from typing import NamedTuple


class Feature(NamedTuple):
    """Something that users can ask for. Its patches apply together or not at all.

    Attributes:
        module: The patches apply when this module has been imported. Without one, they apply on first use.
        needs: Another feature, without which this one is lost too.
    """

    name: str
    module: str | None = None
    needs: "Feature | None" = None


class Patch(NamedTuple):
    """A seam of a host.

    Attributes:
        targets: The names under which the host holds one object, each as `module:attribute`.
        wrapper: The function that is given the object and returns its replacement, as `module:function` from `hosts/`.
            Without one, the feature only relies on the target being there.
        is_entrance: `quantize` passes through it. If the feature is lost, such a call raises, and any other works.
    """

    feature: Feature
    targets: tuple[str, ...]
    wrapper: str | None
    reason: str
    takes_quantize: bool = False


_NLP = "paddlenlp.transformers"
_TASKFLOW = "paddlenlp.taskflow"
_MODELS = "paddlex.inference.models"
_PIPELINES = "paddlex.inference.pipelines"
_PADDLEX_PRETRAINED = f"{_MODELS}.common.transformers.transformers.model_utils"
_DOCUMENTS = f"{_MODELS}.doc_vlm"
_OCR_MODEL = "paddleocr._models.base"
_OCR_PIPELINE = "paddleocr._pipelines.base"

PADDLENLP_IMPORT = Feature("Importing PaddleNLP beside PaddleX", "aistudio_sdk.hub")
PADDLENLP_MODELS = Feature("Quantized models in PaddleNLP's from_pretrained", "paddlenlp")
TASKFLOW = Feature("Quantized models in Taskflow", "paddlenlp", needs=PADDLENLP_MODELS)
PADDLENLP_COMMAND = Feature("The command paddlenlp quantize", "paddlenlp.cli.main")
PADDLEX_MODELS = Feature("Quantized models in PaddleX", "paddlex")
PADDLEX_PIPELINES = Feature("Quantized pipelines in PaddleX", "paddlex", needs=PADDLEX_MODELS)
ONNX_SESSIONS = Feature("ONNX Runtime sessions that share the cores and survive a fork", "paddlex")
DOCUMENT_BATCHES = Feature("Decoding several crops at once", "paddlex")
PADDLEX_DYNAMIC_MODELS = Feature("Quantized dynamic models in PaddleX", _PADDLEX_PRETRAINED)
PADDLEX_COMMAND = Feature("The command paddlex quantize", "paddlex.paddlex_cli")
PADDLEX_FLAG = Feature("The flag --quantize of paddlex", "paddlex.paddlex_cli", needs=PADDLEX_PIPELINES)
PADDLEOCR_MODELS = Feature("Quantized models in paddleocr", "paddleocr", needs=PADDLEX_MODELS)
PADDLEOCR_PIPELINES = Feature("Quantized pipelines in paddleocr", "paddleocr", needs=PADDLEX_PIPELINES)
PADDLEOCR_FLAG = Feature("The flag --quantize of paddleocr", "paddleocr")
LAZY_PARAMETERS = Feature("Building a model without its weights")
LAZY_PADDLENLP = Feature("Building a PaddleNLP model without its weights", needs=LAZY_PARAMETERS)
LAZY_PADDLEX = Feature("Building a document model without its weights", needs=LAZY_PARAMETERS)
PADDLENLP_ROTARY = Feature("One rotary table for all blocks of a PaddleNLP model")
PADDLEX_ROTARY = Feature("One rotary table for all blocks of a document model")
VOCABULARY_HEADS = Feature("Quantized vocabulary heads in T5, BART and their like")

_LLAMA_ROTARIES = ("Llama", "LlamaLinearScaling", "LlamaNTKScaling", "LlamaDynamicNTKScaling", "Llama3")
_GUARD_IS_GLOBAL = "The host's own guard is global, and would also affect a model that another thread builds."
_SAME_TABLES = "Each attention layer builds the same tables, and together they outweigh a small int4 model."

PATCHES = (
    Patch(
        PADDLENLP_IMPORT,
        ("aistudio_sdk.hub:__dict__",),
        "paddlenlp.aistudio:supply_download",
        "PaddleNLP imports a function that aistudio-sdk dropped in 0.3, the oldest version that PaddleX takes.",
    ),
    Patch(
        PADDLENLP_MODELS,
        (f"{_NLP}.model_utils:PretrainedModel.from_pretrained",),
        "paddlenlp.from_pretrained:model_loader",
        "It knows neither quantized folders nor `quantize`.",
        takes_quantize=True,
    ),
    Patch(
        PADDLENLP_MODELS,
        (f"{_NLP}.auto.modeling:_BaseAutoModelClass._from_pretrained",),
        "paddlenlp.from_pretrained:auto_loader",
        "An Auto class reads the config first, by default from Baidu's servers alone, and from no weights file.",
        takes_quantize=True,
    ),
    Patch(
        PADDLENLP_MODELS,
        (f"{_NLP}.configuration_utils:PretrainedConfig.from_pretrained",),
        None,
        "A model's loader hands it every keyword that it does not know.",
        takes_quantize=True,
    ),
    Patch(
        PADDLENLP_MODELS,
        (f"{_NLP}.auto.modeling:_BaseAutoModelClass._get_model_class_from_config",),
        "paddlenlp.from_pretrained:class_finder",
        "It goes by a part of the class's name, and so takes ERNIE 4.5 for the encoder ERNIE.",
    ),
    Patch(
        PADDLENLP_MODELS,
        ("paddlenlp.quantization.quantization_config:QuantizationConfig.from_dict",),
        "paddlenlp.from_pretrained:config_reader",
        "Our configs name an algorithm that it refuses, so that nothing loads without us.",
    ),
    Patch(
        PADDLENLP_MODELS,
        (f"{_NLP}.auto.tokenizer:AutoTokenizer.from_pretrained",),
        "paddlenlp.from_pretrained:tokenizer_loader",
        "It fails on many Hugging Face folders, and opens any path that a tokenizer's config names.",
    ),
    Patch(
        PADDLENLP_MODELS,
        (f"{_NLP}.model_utils:PretrainedModel.save_pretrained",),
        "paddlenlp.from_pretrained:saver",
        "It would write the kernels' own layout, which then loads as a model with random weights.",
    ),
    Patch(
        PADDLENLP_MODELS,
        (f"{_NLP}.auto.configuration:CONFIG_MAPPING",),
        "paddlenlp.from_pretrained:register_configs",
        "It lacks Qwen3 and ERNIE 4.5.",
    ),
    Patch(
        TASKFLOW,
        (f"{_TASKFLOW}.task:Task.__init__",),
        "paddlenlp.taskflow:task_constructor",
        "Every task calls it before it builds its model, and it ignores a keyword that it does not know.",
        takes_quantize=True,
    ),
    Patch(
        TASKFLOW,
        (f"{_TASKFLOW}.taskflow:Taskflow.__init__",),
        "paddlenlp.taskflow:taskflow_constructor",
        "Several tasks unpickle files of their folder as they are built.",
        takes_quantize=True,
    ),
    *(
        Patch(TASKFLOW, (f"{_TASKFLOW}.task:Task.{method}",), None, "A quantized task has its own in its place.")
        for method in ("_construct_model", "_construct_tokenizer", "_get_inference_model", "_check_task_files")
    ),
    *(
        Patch(
            TASKFLOW,
            (f"{_TASKFLOW}.taskflow:Taskflow.{method}",),
            "paddlenlp.taskflow:one_at_a_time",
            "A task keeps the inputs and outputs of a call in itself, so threads would get each other's answers.",
        )
        for method in ("__call__", "from_segments", "set_schema", "set_argument")
    ),
    Patch(
        PADDLENLP_COMMAND,
        ("paddlenlp.cli.main:app",),
        ".cli.host_scripts:add_commands",
        "The script has no hook for commands.",
    ),
    Patch(
        PADDLEX_MODELS,
        tuple(f"{module}:create_predictor" for module in (_MODELS, "paddlex.inference", "paddlex.model", "paddlex")),
        "paddlex.factories:predictor_factory",
        "It would ignore `quantize`, and does not choose the engine of a quantized folder.",
        takes_quantize=True,
    ),
    Patch(
        PADDLEX_MODELS,
        (f"{_MODELS}.predictors:BasePredictor.__init__",),
        "paddlex.factories:refusing_quantize",
        "It ignores `quantize`, which gets this far only in a call that has missed our patch.",
        takes_quantize=True,
    ),
    Patch(
        PADDLEX_PIPELINES,
        tuple(f"{module}:create_pipeline" for module in (_PIPELINES, "paddlex.inference", "paddlex")),
        "paddlex.factories:pipeline_factory",
        "It would ignore `quantize`, as a keyword and in a config.",
        takes_quantize=True,
    ),
    Patch(
        PADDLEX_PIPELINES,
        ("paddlex.utils.subclass_register:AutoRegisterABCMetaClass.__call__",),
        "paddlex.factories:refusing_quantize",
        "A pipeline's class ignores `quantize`, which gets this far only in a call that has missed our patch.",
        takes_quantize=True,
    ),
    Patch(
        PADDLEX_PIPELINES,
        (f"{_PIPELINES}.base:BasePipeline.create_model",),
        "paddlex.factories:module_factory",
        "It passes on only the keys of a module's config that it knows.",
        takes_quantize=True,
    ),
    Patch(
        PADDLEX_PIPELINES,
        tuple(f"{module}:load_pipeline_config" for module in (_PIPELINES, "paddlex.inference")),
        "paddlex.factories:config_loader",
        "A config's paths are absolute, and a quantized pipeline's folder may have moved.",
    ),
    Patch(
        ONNX_SESSIONS,
        (f"{_MODELS}.runners.onnxruntime_runner:ONNXRuntimeRunner._build_session_options",),
        "paddlex.sessions:sharing_cores",
        "A model's idle threads would spin on the cores that the next model needs, and ignore a CPU quota.",
    ),
    Patch(
        ONNX_SESSIONS,
        (f"{_MODELS}.runners.onnxruntime_runner:ONNXRuntimeRunner._create_session",),
        "paddlex.sessions:surviving_forks",
        "A forked process lacks a session's threads, and hangs when it frees the session.",
    ),
    Patch(
        DOCUMENT_BATCHES,
        (f"{_DOCUMENTS}.predictor:DocVLMLocalPredictor.apply",),
        "paddlex.documents.batching:batched_apply",
        "It takes PaddleOCR-VL's crops one by one.",
    ),
    Patch(
        DOCUMENT_BATCHES,
        (f"{_DOCUMENTS}.predictor:DocVLMLocalPredictor._build",),
        "paddlex.documents.batching:keeping_batch_size",
        "Right after it, the host would warn of a batch size over 1, and drop it.",
    ),
    Patch(
        PADDLEX_DYNAMIC_MODELS,
        (f"{_PADDLEX_PRETRAINED}:PretrainedModel.from_pretrained",),
        "paddlex.from_pretrained:model_loader",
        "PaddleX has its own copy of PaddleNLP's loader, which knows neither quantized folders nor `quantize`.",
        takes_quantize=True,
    ),
    Patch(
        PADDLEX_COMMAND,
        ("paddlex.paddlex_cli:main",),
        ".cli.host_scripts:with_our_verbs",
        "It rejects any verb that it does not know.",
    ),
    Patch(
        PADDLEX_FLAG,
        ("paddlex.paddlex_cli:args_cfg",),
        "paddlex.flag:with_our_flag",
        "The script passes on only the flags that it knows, whether it predicts or serves.",
    ),
    Patch(
        PADDLEX_FLAG,
        ("paddlex.paddlex_cli:create_pipeline",),
        "paddlex.factories:pipeline_factory",
        "The script holds the host's own function if it was imported before `activate`.",
    ),
    *(
        Patch(feature, (f"{module}:{name}",), wrapper, reason, takes_quantize)
        for feature, module in ((PADDLEOCR_MODELS, _OCR_MODEL), (PADDLEOCR_PIPELINES, _OCR_PIPELINE))
        for name, wrapper, reason, takes_quantize in (
            ("parse_common_args", "paddleocr.arguments:accepting", "It rejects a keyword that it does not know.", True),
            ("prepare_common_init_args", "paddleocr.arguments:passing_on", "It chooses PaddleX's keywords.", False),
        )
    ),
    *(
        Patch(feature, (target,), wrapper, "It is PaddleX's own function if it was imported before `activate`.")
        for feature, target, wrapper in (
            (PADDLEOCR_MODELS, f"{_OCR_MODEL}:create_predictor", "paddlex.factories:predictor_factory"),
            (PADDLEOCR_PIPELINES, f"{_OCR_PIPELINE}:create_pipeline", "paddlex.factories:pipeline_factory"),
            (PADDLEOCR_PIPELINES, f"{_OCR_PIPELINE}:load_pipeline_config", "paddlex.factories:config_loader"),
        )
    ),
    Patch(
        PADDLEOCR_MODELS,
        (f"{_OCR_MODEL}:PaddleXPredictorWrapper.__init__",),
        "paddleocr.model_names:model_constructor",
        "It fills in its default model's name, and PaddleX then refuses any other model's folder.",
        takes_quantize=True,
    ),
    Patch(
        PADDLEOCR_PIPELINES,
        (f"{_OCR_PIPELINE}:PaddleXPipelineWrapper._get_merged_paddlex_config",),
        "paddleocr.model_names:merged_config",
        "It fills in its default models' names, even over those of a config.",
    ),
    Patch(
        PADDLEOCR_PIPELINES,
        ("paddleocr._pipelines.ocr:PaddleOCR._get_ocr_model_names",),
        "paddleocr.model_names:default_names",
        "Only this call shows that the user has named no model.",
    ),
    Patch(
        PADDLEOCR_PIPELINES,
        (f"{_OCR_PIPELINE}:PaddleXPipelineWrapper.export_paddlex_config_to_yaml",),
        "paddleocr.arguments:config_exporter",
        "The keyword is no part of the merged config, so the file would load the float models.",
    ),
    Patch(
        PADDLEOCR_FLAG,
        (f"{_OCR_MODEL}:add_common_cli_opts", f"{_OCR_PIPELINE}:add_common_cli_opts"),
        "paddleocr.arguments:with_our_flag",
        "All its commands take their common flags from this function.",
    ),
    Patch(
        VOCABULARY_HEADS,
        ("paddle:matmul", "paddle:tensor.matmul", "paddle.nn.functional:linear"),
        "paddlenlp.bare_heads:calling_heads",
        "These models multiply by their head's weight without a layer, and Paddle's operators take only real tensors.",
    ),
    Patch(
        LAZY_PARAMETERS,
        ("paddle.nn.initializer.lazy_init:LazyInitHelper.state",),
        "skeleton:lazy_state",
        _GUARD_IS_GLOBAL,
    ),
    Patch(
        LAZY_PARAMETERS,
        ("paddle.base.layer_helper_base:LayerHelperBase.get_default_dtype",),
        "skeleton:default_dtype",
        _GUARD_IS_GLOBAL,
    ),
    *(
        Patch(feature, (f"{module}:PretrainedModel.init_weights",), "skeleton:skipping_init", _GUARD_IS_GLOBAL)
        for feature, module in ((LAZY_PADDLENLP, f"{_NLP}.model_utils"), (LAZY_PADDLEX, _PADDLEX_PRETRAINED))
    ),
    *(
        Patch(feature, (f"{prefix}RotaryEmbedding.__init__",), "skeleton:building_once", _SAME_TABLES)
        for feature, prefix in (
            *((PADDLENLP_ROTARY, f"{_NLP}.llama.modeling:{kind}") for kind in _LLAMA_ROTARIES),
            (PADDLENLP_ROTARY, f"{_NLP}.qwen2.modeling:Qwen2"),
            (PADDLENLP_ROTARY, f"{_NLP}.mistral.modeling:Mistral"),
            (PADDLEX_ROTARY, f"{_DOCUMENTS}.modeling.qwen2:Qwen2"),
            (PADDLEX_ROTARY, f"{_DOCUMENTS}.modeling.qwen2_vl:Qwen2VL"),
            (PADDLEX_ROTARY, f"{_DOCUMENTS}.modeling.qwen2_5_vl:Qwen2_5_VL"),
        )
    ),
)
FEATURES = tuple(dict.fromkeys(patch.feature for patch in PATCHES))
