"""A folder takes on further methods, seeds and grid points, and keeps what it holds.

The journal names a variant by its place in `method_order`, so that list only grows. A variant may come again under
another name, as `damro` does as `damro_seed=42`. It then has a place of its own, and the answers of the first.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from damro_jax.runs.folder import RunFolder, changes, describe_change
from damro_jax.runs.variants import StoredVariant, stored_variants

GROWING = ("methods", "method_order")
HOW_TO_ADD = ", or add to this one by giving the old and the new value together, as in --seed 42 1"


class Growth:
    """What the folder holds once the command's variants have joined it. Making one changes nothing on the disk."""

    def __init__(self, folder: RunFolder, asked: Sequence[StoredVariant], unseeded: Collection[str]) -> None:
        """`unseeded` names those of `asked` whose answers no seed changes."""
        self._folder, stored = folder, folder.record["settings"]
        self.variants = stored_variants({name: stored["methods"][name] for name in stored["method_order"]})
        """In the journal's order."""
        answered = {entry[1] for entry in folder.entries}
        # What a failed command added last, and never answered, does not bind the folder.
        while self.variants and self.places()[self.variants[-1].name] not in answered:
            self.variants.pop()
        self._held = list(self.variants)
        for variant in asked:
            self._add(variant, variant.name in unseeded)
        # Methods that draw their tokens in other ways make no fair comparison, unless one command sweeps those ways.
        if self._held and all(variant.other_sampling(other) for variant in asked for other in self._held):
            old, new = self._held[0], asked[0]
            folder.refuse(
                [describe_change(key, old.settings[key], new.settings[key]) for key in new.other_sampling(old)]
            )

    def _add(self, variant: StoredVariant, unseeded: bool) -> None:
        if unseeded:
            # It has answers already if the folder holds it under any seed.
            variant = variant._replace(settings=next((x for x in self._held if x.row == variant.row), variant).settings)
        if namesake := next((each for each in self._held if each.name == variant.name), None):
            changed = list(changes(namesake.settings, variant.settings, f"methods.{variant.name}"))
            advice = "choose another folder" + ("" if variant.other_sampling(namesake) else HOW_TO_ADD)
            self._folder.refuse([describe_change(*change) for change in changed], advice)
            return
        self.variants.append(variant)

    def places(self) -> dict[str, int]:
        """Where the journal keeps each variant's answers."""
        first: dict[Any, int] = {}
        return {each.name: first.setdefault((each.row, each.seed), n) for n, each in enumerate(self.variants)}

    def settings(self) -> dict[str, Any]:
        methods = {each.name: each.settings for each in self.variants}
        return self._folder.record["settings"] | {"methods": methods, "method_order": list(methods)}

    def inherited(self, fingerprints: Mapping[str, Any]) -> dict[str, Any]:
        """Of the recorded methods' fingerprints, those that still bind. A further seed must run the same code."""
        by_row = {each.row: fingerprints[each.name] for each in self._held if each.name in fingerprints}
        return {each.name: by_row[each.row] for each in self.variants if each.row in by_row}
