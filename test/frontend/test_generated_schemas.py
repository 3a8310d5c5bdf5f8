"""Schemas as generators write them: random walks of their grammars must satisfy the schema, and pydantic."""

import asyncio
import datetime
import decimal
import enum
import fractions
import ipaddress
import json
import pathlib
import random
import re
import uuid
from typing import Annotated, Any, Literal

import jsonschema
import numpy as np
import pydantic
import pytest
from llguidance import LLMatcher, LLTokenizer
from pydantic import BaseModel, Field, TypeAdapter

from ledgerserve.frontend.grammar.builder import OutputFormat, output_grammar
from ledgerserve.frontend.grammar.patterns import ZOD_DURATION
from ledgerserve.protocol.errors import RequestError

BYTES = LLTokenizer("byte")
ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
TEXT, INTEGER = {"type": "string"}, {"type": "integer"}


class Colour(enum.Enum):
    RED, GREEN = "red", "green"


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    coat: Literal["black"] = "black"


class WhiteCat(BaseModel):
    kind: Literal["cat"] = "cat"
    coat: Literal["white"] = "white"


class Dog(BaseModel):
    kind: Literal["dog", "wolf"] = "dog"
    friend: "Pet | None" = None


Pet = Annotated[Annotated[Cat | WhiteCat, Field(discriminator="coat")] | Dog, Field(discriminator="kind")]
Dog.model_rebuild()


class Keywords(BaseModel):
    """Its fields are named as keywords are."""

    format: Literal["path"]
    uniqueItems: bool
    minProperties: Literal[2]
    oneOf: dict[str, int] = {"const": 2**60}


def matcher_of(schema, strict=True):
    grammar = asyncio.run(output_grammar(OutputFormat("json_schema", schema, "schema", strict)))
    return LLMatcher(BYTES, grammar, log_level=0)


def accepts(matcher, value):
    matcher = matcher.deep_copy()
    return matcher.consume_tokens(list(json.dumps(value, ensure_ascii=False).encode())) and matcher.is_accepting()


def walks(start, count=12):
    rng, weights = random.Random(0), np.ones(BYTES.vocab_size)
    weights[128:256], weights[list(b'"}]')], weights[BYTES.eos_token] = 1e-9, 8, 8
    for _ in range(count):
        matcher, text = start.deep_copy(), bytearray()
        while True:
            bits = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
            (token,) = rng.choices(range(len(weights)), (weights * bits[: len(weights)]).tolist())
            if token == BYTES.eos_token:
                break
            matcher.consume_token(token)
            text.append(token)
        assert not matcher.is_error()
        yield text.decode()


@pytest.mark.parametrize(
    "kind",
    [
        *(pathlib.Path, pydantic.SecretStr, pydantic.SecretBytes, bytes, uuid.UUID, pydantic.UUID1, pydantic.UUID4),
        *(pydantic.Base64Bytes, pydantic.Base64UrlBytes, pydantic.IPvAnyAddress, pydantic.IPvAnyInterface),
        *(ipaddress.IPv4Interface, ipaddress.IPv6Interface, Pet, list[Pet], Keywords, set[Colour], frozenset[bool]),
        *(dict[Colour, int], dict[Literal["a", "b"], dict[Colour, bool]], dict[pydantic.UUID4, bool]),
        *(dict[pathlib.Path, bool], dict[datetime.date, bool], dict[Annotated[str, Field(max_length=3)], bool]),
        *(tuple[int, bool], Annotated[int, Field(ge=-(2**63), le=2**63 - 1)], Annotated[set[str], Field(max_length=1)]),
    ],
    ids=lambda kind: str(kind)[:50],
)
def test_pydantic_reads_whatever_the_strict_grammar_of_its_schema_allows(kind):
    adapter = TypeAdapter(kind)
    for text in walks(matcher_of(schema := adapter.json_schema())):
        jsonschema.validate(json.loads(text), schema)
        adapter.validate_json(text)


@pytest.mark.parametrize(
    "kind",
    [
        *(pydantic.FilePath, pydantic.DirectoryPath, pydantic.AnyUrl, pydantic.PostgresDsn, pydantic.IPvAnyNetwork),
        *(re.Pattern, decimal.Decimal, fractions.Fraction, complex, pydantic.ByteSize, pydantic.Json[Any]),
        *(datetime.timedelta, datetime.time, pydantic.AwareDatetime, pydantic.JsonValue, tuple[()], dict[int, Any]),
    ],
    ids=lambda kind: str(kind)[:50],
)
def test_the_schemas_of_other_types_are_enforced(kind):
    for text in walks(matcher_of(schema := TypeAdapter(list[kind]).json_schema()), 3):
        jsonschema.validate(json.loads(text), schema)


def closed(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (TEXT | {"format": "email", "pattern": ZOD_EMAIL}, "a.b@c.de", "a..b@c.de"),
        (TEXT | {"pattern": ZOD_EMAIL}, "a@c.de", ".a@c.de"),
        (TEXT | {"pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}, "-1.5", "-."),
        (TEXT | {"pattern": r"^(?=.*[A-Z(])(?=.*(\d|\))).{4,}\Z"}, "ab1C", "abcD"),
        ({"const": None}, None, 1),
        ({"type": "object", "propertyNames": {"anyOf": [{"const": "a"}, {"enum": ["b"]}]}}, {"b": 1}, {"c": 1}),
        (
            closed(a=TEXT, b=TEXT) | {"required": [], "oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
            {"b": ""},
            {"a": "", "b": ""},
        ),
        (TEXT | {"format": "cuid2", "pattern": "^[0-9a-z]+$"}, "a1", "A"),
        (TEXT | {"format": "json-pointer"}, "/a~1b", "a"),
        (TEXT | {"format": "ipvanyaddress"}, "fe80::1", "1::2::3"),
        ({"type": "object", "propertyNames": TEXT, "additionalProperties": INTEGER}, {"a": 1}, {"a": "b"}),
        ({"type": "object", "propertyNames": {"pattern": "^x"}}, {"xa": 1}, {"a": 1}),
        ({"anyOf": [{"not": {}}, TEXT]}, "a", 1),
        ({"type": "array", "uniqueItems": False, "items": INTEGER}, [1, 1], ["a"]),
        ({"type": "array", "uniqueItems": True, "items": {"enum": [1, 2, 3]}}, [3, 1], [1, 1]),
        ({"type": "number", "minimum": -3.4028234663852886e38, "maximum": 1.7976931348623157e308}, -1.5, "a"),
        ({"oneOf": [{"const": "a", "title": "A"}, {"const": "b", "title": "B"}]}, "b", "c"),
        ({"oneOf": [{"$ref": "#/x/a"}, closed(b=TEXT)], "x": {"a": closed(a={"format": "path"})}}, {"a": "/"}, {}),
        ({"type": "object", "properties": {"a": TEXT}, "unevaluatedProperties": False}, {"a": ""}, {"b": ""}),
        (closed(a=TEXT | {"$schema": "http://json-schema.org/schema"}), {"a": ""}, {"a": 1}),
        (closed(a=TEXT, b=TEXT) | {"minProperties": 2}, {"a": "", "b": ""}, {"a": ""}),
        (
            closed(a={"oneOf": [TEXT, INTEGER]}, b={"$ref": "#/properties/a/oneOf/1"}),
            {"a": 1, "b": 1},
            {"a": 1, "b": ""},
        ),
    ],
)
def test_what_has_an_equal_form_is_enforced_strictly(schema, good, bad):
    before, matcher = json.dumps(schema), matcher_of(schema)
    assert accepts(matcher, good) and not accepts(matcher, bad)
    assert json.dumps(schema) == before
    for text in walks(matcher, 4):
        jsonschema.validate(json.loads(text), json.loads(before))


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (TEXT | {"format": "duration", "pattern": ZOD_DURATION}, "P1DT2H", "PT"),
        (TEXT | {"pattern": r"^\<a\>\_\é{x}b{,2}$"}, "<a>_é{x}", "<a>_é{x}bbb"),
        (TEXT | {"pattern": r"^[^[\]][[\<]$"}, "a[", "[["),
        (TEXT | {"pattern": r"^\ud83c\udf27\0?$"}, "🌧", "a"),
        (TEXT | {"pattern": r"^[[:digit:]_]\p{Lu}[a-c&&[^b]]{1, 2}$"}, "1Aac", "1Ab"),
        ({"type": "STRING", "enum": None, "minLength": 2.0, "maxLength": 2**53}, "ab", "a"),
        ({"type": "object", "properties": None, "required": None}, {}, []),
    ],
)
def test_other_languages_spellings_are_read(schema, good, bad):
    matcher = matcher_of(schema)
    assert accepts(matcher, good) and not accepts(matcher, bad)


@pytest.mark.parametrize(
    ("schema", "named", "good"),
    [
        (TypeAdapter(set[str]).json_schema(), "uniqueItems", ["a"]),
        (TypeAdapter(dict[Annotated[str, Field(pattern="^a", max_length=3)], int]).json_schema(), "propertyNames", {}),
        ({"oneOf": [INTEGER, {"type": "number"}]}, "oneOf", 1.5),
        ({"oneOf": [closed(tag={"enum": [1, 2]}), closed(tag={"enum": [2.0, 3]})]}, "oneOf", {"tag": 1}),
        (TEXT | {"not": {"const": "a"}}, "not", "b"),
        (TEXT | {"if": {"minLength": 2}, "then": {"pattern": "a"}}, "if", "b"),
        (TEXT | {"pattern": r"(a)\1"}, "backreferences", "aa"),
        (TEXT | {"pattern": r"^(?!admin)\w+$"}, "look-", "user"),
        ({"type": "array", "contains": TEXT}, "contains", ["a"]),
        ({"type": "object", "dependentRequired": {"a": ["b"]}}, "dependentRequired", {}),
        ({"type": "object", "minProperties": 2}, "minProperties", {"a": 1, "b": 2}),
        ({"type": "object", "properties": {"a": {}, "b": {}, "c": {}}, "maxProperties": 2}, "maxProperties", {"a": 1}),
        (INTEGER | {"const": 2**53 + 1}, "const", 2**53 + 1),
    ],
)
def test_the_rest_is_refused_by_name_or_else_loosened_alone(schema, named, good):
    with pytest.raises(RequestError, match=named):
        matcher_of(schema)
    matcher = matcher_of(schema, strict=False)
    assert accepts(matcher, good) and not accepts(matcher, None)


def test_a_rewrite_does_not_multiply_with_nesting():
    schema = INTEGER
    for _ in range(18):
        schema = {"type": "object", "propertyNames": {"enum": ["a", "b"]}, "additionalProperties": schema}
    assert accepts(matcher_of(schema), {"a": {"b": {}}})


@pytest.mark.parametrize("strict", [True, False])
def test_a_malformed_schema_is_a_request_error_at_worst(strict):
    rng = random.Random(0)
    keywords = "oneOf anyOf allOf $ref $defs type enum const required properties patternProperties propertyNames"
    keywords += " additionalProperties items uniqueItems pattern format minimum minProperties maxLength not"

    def value(depth):
        if depth and rng.random() < 0.6:
            return {key: value(depth - 1) for key in rng.sample(keywords.split(), 2)}
        if depth and rng.random() < 0.5:
            return [value(depth - 1), value(depth - 1)]
        return rng.choice([True, False, None, 2, 1e30, "object", "#", "#/oneOf/0", "^(?=", "[", [], {}])

    refused = 0
    for _ in range(120):
        try:
            matcher_of({key: value(3) for key in rng.sample(keywords.split(), 2)}, strict)
        except RequestError:
            refused += 1
    assert 0 < refused < 120
