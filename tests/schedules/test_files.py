"""Requests in JSON."""

import functools
import json
import time

import pytest
from hypothesis import given, settings

import cutebuild as cb
from cutebuild import epilogue
from cutebuild.testing.strategies import legal_requests

REQUEST = {"arch": "sm100", "a": "nvfp4", "tile": (256, 128, 256), "epilogue": "gelu"}


@settings(max_examples=60)
@given(legal_requests())
def test_a_saved_request_selects_the_same_plan(tmp_path_factory, request_):
    path = tmp_path_factory.getbasetemp() / "request.json"
    plan = cb.select(**request_)
    if isinstance(plan.epilogue, epilogue.Expr) and plan.epilogue.find("function"):
        with pytest.raises(ValueError, match="JSON cannot hold"):
            cb.save_request(path, **request_)
        return
    cb.save_request(path, **request_)
    assert cb.select(**cb.load_request(path)) == plan
    path.write_text(json.dumps(plan.to_json()))
    assert cb.select(**cb.load_request(path)) == plan


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_one_written_by_hand(tmp_path, encoding):
    text = '\r\n{ "Arch" : "SM_100a",\r\n\t"A": "NVFP4", "TILE": "256x128x256", "epilogue": "GELU" }\r\n'
    (tmp_path / "mine.json").write_bytes(text.encode(encoding))
    assert cb.select(**cb.load_request(tmp_path / "mine.json")) == cb.select(**REQUEST)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not a request in JSON"),
        (b'{"a": "bf16",}', "line 1"),
        (b'["a"]', "object of keywords"),
        (b'{"a": "bf16", "A": "f16"}', "a is given twice"),
        (b'{"format": 2}', "format 2"),
        (b"[" * 100_000, "not a request in JSON"),
        (b'{"a": "\xe9"}', "not text"),
        (b" " * 2**21, "larger than"),
    ],
    ids=range(8),
)
def test_a_bad_file_is_named(tmp_path, content, message):
    (tmp_path / "bad.json").write_bytes(content)
    with pytest.raises(ValueError, match=f"bad.json .*{message}"):
        cb.load_request(tmp_path / "bad.json")


def test_a_misspelling_is_not_saved(tmp_path):
    with pytest.raises(cb.IllegalConfig, match="nvfp4"):
        cb.save_request(tmp_path / "request.json", **REQUEST | {"a": "nvpf4"})
    assert not list(tmp_path.iterdir())


ACC = {"op": "acc"}


def times(node):
    return {"op": "mul", "args": [ACC, node]}


def test_an_expression_written_by_hand():
    scale = {"op": "Load", "name": "Gain", "dtype": "BF16", "axes": "N"}
    written = {"op": " ADD ", "args": [times(scale), {"op": "constant", "value": 2}]}
    meant = epilogue.acc * epilogue.row_vector("Gain", "bf16") + 2.0
    assert cb.select(arch="sm90", epilogue=written).epilogue == meant


@pytest.mark.parametrize(
    ("written", "message"),
    [
        (times({"op": "scalar", "name": None}), "name is text, not None"),
        (times({"op": "load", "name": "x", "dtype": ["f32"]}), "dtype is text, not ['f32']"),
        (times({"op": "constant", "value": "2"}), "value is a number, not '2'"),
        (times({"op": "constant", "value": 10**400}), "value is a number, not 1000"),
        (times(2), 'a node is an object such as {"op": "acc"}, not 2'),
        ({"op": ["relu"], "args": [ACC]}, "op is text"),
        ({"op": "relu", "args": ACC}, "args is a list"),
        ({"args": [ACC]}, "a node is an object"),
        ({"op": "relu", "args": [ACC | {"name": "x"}]}, "acc has the fields op, args, and no 'name'"),
        (times({"op": "vector", "name": "x"}), "'vector' with 0 arguments: it is no operation"),
    ],
    ids=range(10),
)
def test_a_malformed_expression_is_refused(written, message):
    (violation,) = cb.explain(arch="sm90", epilogue=written).violations
    assert message in violation.message


def test_a_keyword_beside_a_plan_is_not_lost(tmp_path):
    printed = cb.explain(**REQUEST).to_dict()
    (path := tmp_path / "plan.json").write_text(json.dumps(printed | {"d": "f32"}))
    with pytest.raises(ValueError, match='d stands beside "plan"'):
        cb.load_request(path)
    path.write_text(json.dumps(printed | {"plan": printed["plan"] | {"d": "f16"}}))
    assert cb.select(**cb.load_request(path)).d == "f16"


@pytest.mark.parametrize("known", [REQUEST, REQUEST | {"tile": (7, 7, 7)}, {"arch": "sm1", "a": "?"}])
def test_thousands_of_unknown_keys_are_refused_quickly_with_a_fix(tmp_path, known):
    strays = {f"stage_{i}": i for i in range(4000)}
    (path := tmp_path / "request.json").write_text(json.dumps(known | strays))
    start = time.process_time()
    for refuser in (cb.select, cb.explore, functools.partial(cb.save_request, path)):
        with pytest.raises(cb.IllegalConfig, match=r"4,000 names are not keywords.*'stage_3999'") as refusal:
            refuser(**cb.load_request(path))
    assert time.process_time() - start < 10
    assert cb.explain(**known | strays | refusal.value.fixes[0]).legal


def test_a_few_misspelt_keys_each_get_their_nearest():
    (fix, *_) = cb.explain(arch="sm90", stage=3, rastre="m", layout_aa="col").fixes
    assert {key: x for key, x in fix.items() if x} == {"stages": 3, "raster": "m", "layout_a": "col"}
