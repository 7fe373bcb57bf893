"""Settings of the ensemble: several methods' linear probes, weighted by inner cross-validation."""

from collections.abc import Iterator, Sequence
from typing import Literal, override

from brainsweep.config.base import UniqueList
from brainsweep.config.methods.base import MethodSettings, StudyContext
from brainsweep.config.methods.classical import MorphometrySettings, TissueSettings
from brainsweep.utils.text import format_suggestion, join_with_and, mark_citation

STACKING_CITATION = mark_citation("Wolpert (1992). Stacked generalization. Neural Networks 5, 241–259.")


class EnsembleSettings(MethodSettings):
    """A stack of other methods, its *members*. The ensemble computes no features of its own."""

    kind: Literal["ensemble"] = "ensemble"
    methods: UniqueList[str] = []
    """The methods to combine. By default a robust `tissue` and `morphometry`, added as `{name}-tissue` and
    `{name}-morphometry`."""
    invariant: bool = True

    linear_probe_only = True

    @override
    def describe(self) -> str:
        return f"a stack of {join_with_and(self.methods)}, weighted by inner cross-validation {STACKING_CITATION}"

    @override
    def get_member_names(self, name: str) -> list[str]:
        return self.methods

    @override
    def get_derived_methods(self, name: str, study_levels: Sequence[str]) -> dict[str, MethodSettings]:
        """Return the ensemble. If `methods` is empty, also add the default tissue and morphometry members."""
        if self.methods:
            return {name: self}
        inherited_fields = self.model_dump(include={"tasks", "levels", "invariant"})
        members = {
            f"{name}-tissue": TissueSettings(robust=True, **inherited_fields),
            f"{name}-morphometry": MorphometrySettings(**inherited_fields),
        }
        ensemble = self.model_copy(update={"methods": list(members)})
        return {name: ensemble, **members}

    @override
    def find_study_errors(self, context: StudyContext) -> Iterator[str]:
        members = []
        for member_name in self.methods:
            if member_name not in context.methods:
                yield f"names no known method, '{member_name}'. {format_suggestion(member_name, context.methods)}"
                continue
            member = context.methods[member_name]
            if member.trains_network or isinstance(member, EnsembleSettings):
                yield f"can combine only methods with fixed features, and not '{member_name}'."
            members.append(member)
        if len(self.methods) < 2 or not any(member.uses_images for member in members):
            yield "needs two methods or more, and one of them must see the images."
