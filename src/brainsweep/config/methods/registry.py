"""The list of all kinds of method, and the pydantic type that selects one by its `kind`."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Annotated, Union

from pydantic import Field, TypeAdapter

from brainsweep.config.methods.base import MethodSettings

# Each entry is module:class, within this package. The order is that of docs/reference.md.
METHOD_SETTINGS_NAMES = (
    "planar:MvrSettings",
    "planar:MeanSliceSettings",
    "planar:SlicesSettings",
    "planar:EigenslicesSettings",
    "planar:ProjectionSettings",
    "planar:RaptorSettings",
    "planar:Anymc3dSettings",
    "planar:TokensSettings",
    "vit:MaeSettings",
    "vit:JepaSettings",
    "vit:ScratchSettings",
    "external:PublishedEncoderSettings",
    "external:CustomEncoderSettings",
    "classical:VoxelsSettings",
    "classical:TissueSettings",
    "classical:MorphometrySettings",
    "regions:RegionsSettings",
    "tabular:CovariatesSettings",
    "tabular:FeatureTableSettings",
    "ensemble:EnsembleSettings",
)
METHOD_SETTINGS: list[type[MethodSettings]] = [
    resolve_name(f"brainsweep.config.methods.{name}") for name in METHOD_SETTINGS_NAMES
]

if TYPE_CHECKING:  # a type checker cannot evaluate a union that is built at run time
    AnyMethodSettings = MethodSettings
else:
    AnyMethodSettings = Annotated[Union[*METHOD_SETTINGS], Field(discriminator="kind")]


def parse_method_settings(raw_settings: object) -> MethodSettings:
    """Validate one method's settings.

    Parameters
    ----------
    raw_settings
        A mapping with `kind` and any other keys of that kind.

    Returns
    -------
    MethodSettings
        An instance of the subclass that `kind` selects.

    Raises
    ------
    pydantic.ValidationError
        If the kind is unknown or a value is invalid.
    """
    return TypeAdapter(AnyMethodSettings).validate_python(raw_settings)
