"""Settings of the 3D encoders that third parties pretrained and published."""

from typing import Annotated, Any, Literal, Self, override

from pydantic import AfterValidator, Field, model_validator

from brainsweep.config.base import NO_LEVEL, EncoderSettings, PreprocessingSettings, Settings, UserPath
from brainsweep.config.levels import Level
from brainsweep.config.methods.base import AdaptableSettings, EncoderShape, FitMode
from brainsweep.utils.text import mark_citation

# Each kind's published input format and checkpoint layout. They replace the defaults of the fields.
KIND_DEFAULTS: dict[str, dict[str, Any]] = {
    "medicalnet": {},
    "brainiac": {"native_level": "P7", "input": {"shape": (96, 96, 96)}},
    "mri-core": {"input": {"intensity": "range", "shape": (1024, 1024, 32)}},
    "brainmvp": {
        "entry": "state_dict",
        "prefix": "module.encoder.uniformer.",
        "output": -1,
        "dense": True,
        "map_axes": (2, 0, 1),
        "native_level": "P4",
        "input": {"crop": True, "shape": (96, 96, 96), "intensity": "range", "percentiles": (5, 95)},
    },
    "3dino": {
        "entry": "teacher",
        "prefix": "backbone.",
        "input": {"shape": (112, 112, 112), "intensity": "range", "percentiles": (0.05, 99.95), "bounds": (-1, 1)},
    },
    "genbrain": {"entry": "ema", "native_level": "P7", "input": {"shape": (96, 96, 96)}},
    "radfm": {
        "prefix": "embedding_layer.vision_encoder.",
        "output": 0,
        "input": {"shape": (512, 512, 64), "intensity": "range", "channels": 3},
    },
}

KIND_CITATIONS = {
    "medicalnet": mark_citation(
        "Chen et al. (2019). Med3D: transfer learning for 3D medical image analysis. arXiv 1904.00625."
    ),
    "brainiac": mark_citation(
        "Tak et al. (2026). A generalizable foundation model for analysis of human brain MRI. "
        "Nature Neuroscience 29, 945–956."
    ),
    "mri-core": mark_citation(
        "Dong et al. (2025). MRI-CORE: a foundation model for magnetic resonance imaging. arXiv 2506.12186."
    ),
    "brainmvp": mark_citation("Rui et al. (2025). Multi-modal vision pre-training for medical image analysis. CVPR."),
    "3dino": mark_citation(
        "Xu et al. (2025). A generalizable 3D framework and model for self-supervised learning in medical imaging. "
        "npj Digital Medicine 8, 639."
    ),
    "genbrain": mark_citation(
        "Yang et al. (2025). GenBrain: a generative foundation model of multimodal brain imaging. medRxiv."
    ),
    "radfm": mark_citation(
        "Wu et al. (2025). Towards generalist foundation model for radiology by leveraging web-scale 2D&3D medical "
        "data. Nature Communications 16, 7866."
    ),
}


def _validate_axis_order(axes: tuple[int, int, int]) -> tuple[int, int, int]:
    """Require that `axes` is a permutation of the three spatial axes."""
    if sorted(axes) != [0, 1, 2]:
        raise ValueError("these must be 0, 1 and 2 in some order.")
    return axes


AxisOrder = Annotated[tuple[int, int, int], AfterValidator(_validate_axis_order)]


class InputSettings(Settings):
    """The conversion of a preprocessed volume to an external encoder's input. The steps run in the fields' order."""

    crop: bool = False
    """Crop to the foreground's box."""
    shape: tuple[int, int, int] | None = None
    """Resize to this many voxels along R, A and S."""
    intensity: Literal["zscore", "range"] = "zscore"
    """`zscore` standardises the foreground on a background of zero. `range` maps `percentiles` to `bounds`."""
    percentiles: tuple[float, float] = (0, 100)
    """The lower and the upper percentile, over all the voxels."""
    bounds: tuple[float, float] = (0, 1)
    """The output range. Values beyond it are clipped."""
    axes: AxisOrder = (0, 1, 2)
    """The order of the spatial axes, where R, A and S are 0, 1 and 2."""
    channels: int = Field(default=1, ge=1)
    """The volume is repeated to this many channels."""

    @model_validator(mode="after")
    def _validate_ranges(self) -> Self:
        """Require increasing `percentiles` within 0–100, and increasing `bounds`."""
        if not 0 <= self.percentiles[0] < self.percentiles[1] <= 100 or self.bounds[0] >= self.bounds[1]:
            raise ValueError("`percentiles` must rise within 0–100, and `bounds` must rise.")
        return self


class ExternalSettings(AdaptableSettings):
    """Base class of the methods that use a third party's pretrained encoder."""

    weights: UserPath
    """The checkpoint, as published."""
    input: InputSettings = InputSettings()
    """The encoder's input format. Keys that are left out keep the kind's own values."""
    native_level: Level = "P2"
    """The level nearest to what it was trained on. Scores at other levels are labelled as such."""

    implementation = "brainsweep.methods.external.method:ExternalMethod"
    cache_key_exclusions = AdaptableSettings.cache_key_exclusions | {"native_level"}
    post_fit_fields = {"lora", "training"}

    @model_validator(mode="before")
    @classmethod
    def _apply_kind_defaults(cls, raw_settings: Any) -> Any:
        """Fill the keys that the user left out from `KIND_DEFAULTS`, inside `input` too."""
        if not isinstance(raw_settings, dict):
            return raw_settings
        defaults = KIND_DEFAULTS.get(str(raw_settings.get("kind")), {})
        merged_settings = defaults | raw_settings
        input_overrides = raw_settings.get("input") or {}
        if isinstance(input_overrides, dict):
            merged_settings["input"] = defaults.get("input", {}) | input_overrides
        return merged_settings

    @property
    @override
    def has_dense_features(self) -> bool:
        return True

    @property
    @override
    def fit_mode(self) -> FitMode:
        return FitMode.IMPORTED

    @override
    def get_fit_level(self, level: str) -> str:
        """Return `NO_LEVEL`, because one set of weights serves every level."""
        return NO_LEVEL

    @override
    def estimate_operations(
        self, preprocessing: PreprocessingSettings, encoder: EncoderSettings, encoder_shape: EncoderShape
    ) -> float:
        """Return a nominal count, because the architecture is unknown until the checkpoint is read."""
        return 1e12

    @override
    def get_report_columns(self) -> dict[str, str]:
        return {"native_level": self.native_level}

    @override
    def describe(self) -> str:
        description = f"the published {self.kind} encoder"
        if self.kind in KIND_CITATIONS:
            description += f" {KIND_CITATIONS[self.kind]}"
        return description + self._describe_adapters()


class PublishedEncoderSettings(ExternalSettings):
    """An external encoder whose architecture brainsweep implements."""

    kind: Literal["medicalnet", "brainiac", "mri-core"]


class CustomEncoderSettings(ExternalSettings):
    """An external encoder whose code the user installs. Building it runs that code."""

    kind: Literal["external", "brainmvp", "3dino", "genbrain", "radfm"]
    build: str = Field(pattern=r"^[\w.]+:[\w.]+$")
    """`module:function`, which returns the torch module."""
    arguments: dict[str, Any] = {}
    """The function's keyword arguments."""
    entry: str | None = None
    """The checkpoint's entry that holds the tensors, such as `state_dict`."""
    prefix: str = ""
    """Only the tensors whose names start with this are the module's."""
    output: int | None = None
    """Which item to take, where the module returns several."""
    dense: bool = False
    """Whether its output can serve segmentation: a map, (batch, channels, x, y, z), or a cube of tokens, row by row."""
    map_axes: AxisOrder = (0, 1, 2)
    """Which of its input's spatial axes the map's are, where the module reorders them."""

    @property
    @override
    def has_dense_features(self) -> bool:
        return self.dense
