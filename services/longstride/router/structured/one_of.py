"""Tells whether a value could fit two options of a oneOf.

A grammar can enforce only anyOf. That is the same as oneOf if the options do not overlap.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from itertools import combinations, product

from longstride.router.structured.schemas import Case, SchemaDocument, json_type

# How far into objects to look for the property that tells two options apart.
_MAX_SEARCH_DEPTH = 3


def one_of_may_overlap(document: SchemaDocument, cases: list[Case]) -> bool:
    """Return False only if the cases from different options of each oneOf are surely disjoint."""
    for a, b in _pairs_to_compare(document, [case for case in cases if case.one_of_choices]):
        document.count_steps(1)
        taken = dict(a.one_of_choices)
        exclusive = any(taken.get(one_of, index) != index for one_of, index in b.one_of_choices)
        if exclusive and not _are_disjoint(document, a, b, _MAX_SEARCH_DEPTH):
            return True
    return False


def _pairs_to_compare(document: SchemaDocument, cases: list[Case]) -> Iterator[tuple[Case, Case]]:
    """Yield the pairs that no tag tells apart, so that a long tagged union costs little."""
    by_path: dict[Hashable, list[Case]] = defaultdict(list)
    by_tag: dict[Hashable, list[Case]] = defaultdict(list)
    for case in cases:
        path, values = _find_tag(document, case)
        by_path[path].append(case)
        for value in values:
            by_tag[path, value].append(case)
    for left, right in combinations(by_path.values(), 2):
        yield from product(left, right)
    for same_tag in by_tag.values():
        yield from combinations(same_tag, 2)


def _find_tag(document: SchemaDocument, case: Case) -> tuple[Hashable, Iterable[Hashable]]:
    """Return the path at which the case demands one of a few constants, and those constants."""
    if (constants := case.constants()) is not None:
        return (), constants
    for name in case.names("required") if case.types() == ["object"] else ():
        inner = document.cases(case.property_schemas(name))
        if len(inner) == 1 and (constants := inner[0].constants()) is not None:
            return (name,), constants
    return None, [None]


def _are_disjoint(document: SchemaDocument, a: Case, b: Case, depth: int) -> bool:
    types, left, right = set(a.types()) & set(b.types()), a.constants(), b.constants()
    if left is not None and right is not None and left.keys().isdisjoint(right):
        return True
    for constants in filter(None, (left, right)):
        types &= set(map(json_type, constants.values()))
    if types != {"object"} or depth == 0:
        return not types
    for name in a.names("required") | b.names("required"):
        pairs = product(*(document.cases(case.property_schemas(name)) for case in (a, b)))
        if all(_are_disjoint(document, x, y, depth - 1) for x, y in pairs):
            return True
    return False
