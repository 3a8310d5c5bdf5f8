"""What a tower's file builds on. Its fields are the keys of `vision_config`, with transformers' defaults."""

from typing import Annotated, Any, ClassVar, NamedTuple, TypeVar

import msgspec

from ledgerserve.architectures.files import Positive, Size
from ledgerserve.architectures.layers import Activation
from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.architectures.vision.spec import Preparation, VisionSpec
from ledgerserve.protocol.errors import ConfigError

T = TypeVar("T")
Depth = Annotated[int, msgspec.Meta(ge=1, le=1024)]
_ACTIVATIONS = {
    "gelu": Activation("gelu"),
    "gelu_pytorch_tanh": Activation("gelu_tanh"),
    "quick_gelu": Activation("quick_gelu"),
    "silu": Activation("silu"),
}


def read_settings(value: object, kind: type[T]) -> T:
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError as error:
        remedy = "Mend preprocessor_config.json, or --mm-process-config."
        raise ConfigError(f"The image processor's settings cannot be used: {error}. {remedy}") from error


class Given(NamedTuple):
    raw: dict[str, Any]  # config.json, with the text model's keys at the top.
    text: ModelSpec
    saved: dict[str, Any]  # The image processor's settings,
    asked: dict[str, Any]  # and those of --mm-process-config.

    @property
    def settings(self) -> dict[str, Any]:
        return {key: value for key, value in (self.saved | self.asked).items() if value is not None}


class _Colours(msgspec.Struct):
    image_mean: tuple[float, float, float]
    image_std: tuple[Positive, Positive, Positive]
    do_rescale: bool = True
    rescale_factor: float = 1 / 255
    do_normalize: bool = True


class Tower(msgspec.Struct, kw_only=True):
    model_types: ClassVar[tuple[str, ...]]
    tunable: ClassVar[tuple[str, ...]] = ()  # The keys that --mm-process-config may give.
    colours: ClassVar[dict[str, Any]] = {"image_mean": 0.5, "image_std": 0.5}

    patch_size: Size
    hidden_act: str = "gelu_pytorch_tanh"

    def spec(self, given: Given) -> VisionSpec:
        """Raises ConfigError for what we cannot run."""
        raise NotImplementedError

    def activation(self) -> Activation:
        if self.hidden_act not in _ACTIVATIONS:
            raise ConfigError(f"The vision tower's activation {self.hidden_act} is not supported.")
        return _ACTIVATIONS[self.hidden_act]

    def preparation(self, given: Given, processor: str, own: dict[str, Any], **fields: Any) -> Preparation:
        """The processor gets the `own` settings. It only resizes and cuts: the worker does the arithmetic."""
        settings = self.colours | given.settings
        alike = {key: [settings[key]] * 3 for key in self.colours if isinstance(settings[key], int | float)}
        colours = read_settings(settings | alike, _Colours)
        means, deviations = (colours.image_mean, colours.image_std) if colours.do_normalize else ((0,) * 3, (1,) * 3)
        factor = colours.rescale_factor if colours.do_rescale else 1.0
        if not given.settings.get("do_resize", True):
            raise ConfigError("An image processor without `do_resize` is not supported.")
        resample = {key: given.settings[key] for key in ("resample",) if key in given.settings}
        return Preparation(
            processor=processor,
            settings=read_settings(resample, dict[str, Annotated[int, msgspec.Meta(ge=0, le=5)]]) | own,
            scale=tuple(factor / deviation for deviation in deviations),
            shift=tuple(-mean / deviation for mean, deviation in zip(means, deviations, strict=True)),
            **fields,
        )
