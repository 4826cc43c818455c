"""Digests follow the whole content of files, and public names hold no folder."""

import hashlib
import shutil
from pathlib import Path
from unittest import mock

import pytest
from huggingface_hub import constants

from omni_pipelines.media import files, weights
from omni_pipelines.media.files import file_digest
from omni_pipelines.media.public_names import bare_name, source_name, without_folders
from omni_pipelines.media.weights import LoadedWeights, weights_digest

SHA_256_OF_ABC = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"  # FIPS 180-2, appendix B.1


@pytest.fixture
def shard(tmp_path):
    path = tmp_path / "model/transformer/weights.safetensors"
    path.parent.mkdir(parents=True)
    path.write_bytes(b"abc")
    return path


def test_a_digest_is_the_sha_256_of_every_byte(shard):
    assert file_digest(shard) == SHA_256_OF_ABC
    digests = set()
    for middle in (b"x", b"y"):
        shard.write_bytes(bytes(5 << 20) + middle + bytes(5 << 20))
        digests.add(weights_digest(shard.parents[1]))
    assert len(digests) == 2


def test_weights_have_one_digest_in_any_folder_and_the_hubs_blobs_are_not_read(shard, tmp_path):
    expected = weights_digest(shard.parents[1])
    snapshot = shutil.copytree(shard.parents[1], tmp_path / "snapshots/commit")
    link = snapshot / "transformer" / shard.name
    (tmp_path / "blobs").mkdir()
    link.rename(tmp_path / "blobs" / SHA_256_OF_ABC)
    link.symlink_to(f"../../../blobs/{SHA_256_OF_ABC}")
    with mock.patch.object(weights, "file_digest", side_effect=AssertionError):
        assert weights_digest(snapshot) == expected


def test_each_version_of_a_large_shard_is_read_once(shard, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.setattr(files, "_REMEMBERED_BYTES", 1)
    with mock.patch.object(hashlib, "file_digest", wraps=hashlib.file_digest) as read:
        first = weights_digest(shard.parents[1])
        assert (weights_digest(shard.parents[1]), read.call_count) == (first, 1)
        shard.write_bytes(b"abcd")
        assert weights_digest(shard.parents[1]) != first


def test_loaded_weights_do_not_take_the_digest_of_a_newer_file(shard):
    asked_early, asked_late = LoadedWeights(shard.parents[1]), LoadedWeights(shard.parents[1])
    expected = weights_digest(shard.parents[1])
    assert asked_early.digest == expected
    shard.write_bytes(b"newer")
    assert (asked_early.digest, asked_late.digest) == (expected, None)


def test_names_lose_their_folders(tmp_path, monkeypatch):
    Path(tmp_path, "acme/ink").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    assert {bare_name(path) for path in ("~/acme/a b.png", r"C:\acme\a b.png", "../a b.png")} == {"a b.png"}
    names = {
        "mini": "mini",
        "nvidia/Cosmos3-Nano": "nvidia/Cosmos3-Nano",
        "acme/ink": "ink",
        "acme/ink/": "ink",
        "gone/ink.safetensors": "ink.safetensors",
        "/gone/ink": "ink",
        "~nobody-at-all/ink": "ink",
        ".": tmp_path.name,
    }
    assert {source: source_name(source) for source in names} == names


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Cannot read /home/ann/acme/a.png: it is cut short.", "Cannot read a.png: it is cut short."),
        ("No such file: '/home/ann/Acme Inc/a b.png'", "No such file: 'a b.png'"),
        (r"C:\Users\ann\a.png is damaged", "a.png is damaged"),
        ("/mnt/Known Client/a.png and ~/b/c.png differ", "a.png and c.png differ"),
        ("https://ann:secret@example.org/acme/a.png?token=1 timed out", "https://example.org timed out"),
        ("It takes at least 1/4, and/or 16/9 / 2.", "It takes at least 1/4, and/or 16/9 / 2."),
    ],
)
def test_messages_lose_their_folders_and_credentials(message, expected):
    assert without_folders(message, ["/mnt/Known Client/a.png"]) == expected
