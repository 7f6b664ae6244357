"""Rendering a chat template takes bounded memory and time."""

import itertools

import pytest

from longstride.router.errors import ApiError
from longstride.router.text import template
from tests.router.text.chat_models import TOO_LONG, Chat, chat, turn

HI = [turn("user", "Hi")]


@pytest.mark.parametrize(
    ("source", "variables"),
    [
        ("{% for m in messages %}{{ eos_token }}{% endfor %}", {"eos_token": "a" * 10**6}),
        ("{% set a %}{% for m in messages %}{{ x }}{% endfor %}{% endset %}", {"x": "a" * 10**6}),
        ("{{ ('-' * (x or 1)) | length }}", {"x": 10**10}),
        ("{{ messages | tojson(indent=x or 1) | length }}", {"x": 10**5}),
        (
            "{% set n = namespace(a='a') %}{% for m in messages %}{% set n.a = n.a ~ n.a %}"
            "{% endfor %}",
            {},
        ),
    ],
    ids=range(5),
)
def test_a_request_cannot_make_a_template_write_huge_text(source, variables):
    with pytest.raises(ApiError, match=TOO_LONG):
        chat(source).encode(HI * 1000, chat_template_kwargs=variables)


def test_a_quadratic_template_runs_out_of_time(monkeypatch):
    model = Chat("{% for a in messages %}{% for b in messages %}{% endfor %}{% endfor %}")
    readings = itertools.count()

    class Clock:
        monotonic = thread_time = staticmethod(lambda: next(readings) / 1000)

    monkeypatch.setattr(template, "time", Clock)
    with pytest.raises(ApiError, match="of CPU time"):
        model.encode(HI * 10_000)
    assert next(readings) < 1000
