"""Tells whether a oneOf is just an anyOf, which it is if no value fits two of its options."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from itertools import combinations, product

from longstride.router.structured.schemas import Case, Document, type_of

# How far into objects to look for the property that tells two options apart.
_DEPTH = 3


def may_overlap(document: Document, cases: list[Case]) -> bool:
    for a, b in _suspects(document, [case for case in cases if case.choices]):
        document.spend(1)
        taken = dict(a.choices)
        rivals = any(taken.get(one_of, index) != index for one_of, index in b.choices)
        if rivals and not _disjoint(document, a, b, _DEPTH):
            return True
    return False


def _suspects(document: Document, cases: list[Case]) -> Iterator[tuple[Case, Case]]:
    """All pairs but those that one tag tells apart, so that a long tagged union costs little."""
    by_place: dict[Hashable, list[Case]] = defaultdict(list)
    by_tag: dict[Hashable, list[Case]] = defaultdict(list)
    for case in cases:
        place, values = _tag(document, case)
        by_place[place].append(case)
        for value in values:
            by_tag[place, value].append(case)
    for left, right in combinations(by_place.values(), 2):
        yield from product(left, right)
    for alike in by_tag.values():
        yield from combinations(alike, 2)


def _tag(document: Document, case: Case) -> tuple[Hashable, Iterable[Hashable]]:
    """Where the case demands one of a few constants, as a path, and those constants."""
    if (constants := case.constants()) is not None:
        return (), constants
    for name in case.names("required") if case.types() == ["object"] else ():
        inner = document.cases(case.property_schemas(name))
        if len(inner) == 1 and (constants := inner[0].constants()) is not None:
            return (name,), constants
    return None, [None]


def _disjoint(document: Document, a: Case, b: Case, depth: int) -> bool:
    types, left, right = set(a.types()) & set(b.types()), a.constants(), b.constants()
    if left is not None and right is not None and left.keys().isdisjoint(right):
        return True
    for constants in filter(None, (left, right)):
        types &= set(map(type_of, constants.values()))
    if types != {"object"} or depth == 0:
        return not types
    for name in a.names("required") | b.names("required"):
        pairs = product(*(document.cases(case.property_schemas(name)) for case in (a, b)))
        if all(_disjoint(document, x, y, depth - 1) for x, y in pairs):
            return True
    return False
