"""A user's part in a stored plan: what it declared, without its code. That is all that a launch needs."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from cutebuild.spec import fingerprint
from cutebuild.spec.parts import base
from cutebuild.spec.parts.base import Argument, Barriers, Buffer, Part, Warps

if TYPE_CHECKING:
    from cutebuild.spec.plan import Plan

_TRAITS = {
    "loader": ("arrivals",),
    "mainloop": ("hands_over",),
    "store": ("staged",),
    "scheduler": ("persistent", "rising", "pieces"),
}
_ARGUMENTS: dict[str, Any] = {"number": base.Number, "vector": base.Vector, "derived": base.Derived}


def digest(part: Part) -> str:
    """It changes with the code of the description and of the device class, and with all that they reach."""
    if isinstance(part, StoredPart):
        return part.record["digest"]
    return fingerprint.digest((type(part), vars(part), part.device_class()))


def to_json(part: Part, plan: Plan) -> dict[str, Any]:
    """`plan` is as it runs."""
    return {
        "kind": part.kind,
        "name": part.name,
        "summary": part.summary,
        "digest": digest(part),
        "traits": {name: getattr(part, name) for name in _TRAITS[part.kind]},
        "shared_memory": [list(each) for each in part.shared_memory(plan)],
        "barriers": list(part.barriers(plan)),
        "warps": [list(each) for each in part.warps(plan)],
        "arguments": [[type(each).__name__.lower(), *each] for each in part.arguments(plan)],
    }


class StoredPart(Part):
    name = summary = ""

    def __init__(self, record: dict[str, Any]) -> None:
        vars(self).update({key: record["traits"][key] for key in _TRAITS[record["kind"]]})
        vars(self).update({key: record[key] for key in ("kind", "name", "summary")})
        self.record = record

    def shared_memory(self, plan: Plan) -> Iterable[Buffer]:
        return [Buffer(*each) for each in self.record["shared_memory"]]

    def barriers(self, plan: Plan) -> Barriers:
        return Barriers(*self.record["barriers"])

    def warps(self, plan: Plan) -> Iterable[Warps]:
        return [Warps(*each) for each in self.record["warps"]]

    def arguments(self, plan: Plan) -> Iterable[Argument]:
        return [_ARGUMENTS[kind](*fields) for kind, *fields in self.record["arguments"]]

    def device_class(self) -> Any:
        raise ValueError(
            f"the {self.kind} is {self.name}, whose code a saved plan does not hold: build from a request "
            "with the part itself, or load an export"
        )

    def __repr__(self) -> str:
        return f"<the stored {self.kind} {self.name}>"
