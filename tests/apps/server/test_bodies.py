"""The three encodings of a request, and the limits on each."""

import codecs
import json

import pytest
import requests
from starlette.requests import Request

from omni_pipelines.apps.server.bodies import read_body

FORM = "application/x-www-form-urlencoded"
PROMPT = "ein Würfel, 立方体 🎲"


def read(body, content_type=FORM):
    scope = {"type": "http", "query_string": b"", "headers": [(b"content-type", content_type.encode())]}
    return read_body(Request(scope), body)


def multipart(*fields, upload=b"\xff\xfe"):
    request = requests.Request("POST", "http://localhost", data=list(fields), files={"image": upload}).prepare()
    return request.body, request.headers["Content-Type"]


@pytest.mark.parametrize(
    "body",
    [
        f"prompt={PROMPT}".encode(),
        f"prompt={requests.utils.quote(PROMPT)}".encode(),
        json.dumps({"prompt": PROMPT}).encode(),
        codecs.BOM_UTF8 + json.dumps({"prompt": PROMPT}, ensure_ascii=False).encode(),
    ],
    ids=["raw", "escaped", "json", "json-from-notepad"],
)
def test_what_curl_calls_a_form_keeps_its_text(body):
    assert read(body) == [("prompt", PROMPT)]


def test_a_multipart_form_has_texts_lists_nests_and_uploads():
    fields = [("prompt", PROMPT), ("negative_prompt", ""), ("sigmas[]", "1"), ("sigmas[]", "0.5")]
    fields += [("extra_body[extra_args][edge][control_weight]", "2")]
    upload = bytes(range(256)) * 2**13
    assert dict(read(*multipart(*fields, upload=upload))) == {
        "prompt": PROMPT,
        "negative_prompt": "",
        "sigmas": ["1", "0.5"],
        "edge": {"control_weight": "2"},
        "image": upload,
    }


def cut_short(body, content_type):
    return body[:-40], content_type


@pytest.mark.parametrize(
    ("sent", "message"),
    [
        (lambda: ["prompt=Würfel".encode("cp1252")], "not UTF-8"),
        (lambda: [b"prompt=W%FCrfel"], "not UTF-8"),
        (lambda: multipart(("prompt", "立方体".encode("cp932"))), "not UTF-8"),
        (lambda: cut_short(*multipart(("prompt", "a cube"))), "cut short"),
        (lambda: [b"prompt=a", "multipart/form-data"], "not valid multipart"),
        (lambda: multipart(("lora" + "[x]" * 70, "1")), "levels of nesting"),
        (lambda: [b"lora" + b"]x" * 70 + b"=1"], "levels of nesting"),
        (lambda: [b'{"extra_body":' * 70 + b'{"seed": 1}' + b"}" * 70], "levels of nesting"),
        (lambda: [b"a[]=1&" * 1000], "more than 1,000 fields"),
        (lambda: multipart(*[("a[]", "1")] * 1000), "more than 1,000 fields"),
        (lambda: [b'{"input": [' + b"[]," * 2**20 + b"[]]}"], "commas and opening brackets"),
        (lambda: [b"seed=1&seed=2"], "`seed` is given twice"),
    ],
)
def test_a_body_that_cannot_be_read_rightly_is_refused(sent, message):
    with pytest.raises(ValueError, match=message):
        read(*sent())
