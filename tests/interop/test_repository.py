"""A ladder's card and files, as the hub's client and llama.cpp read them."""

import shlex
import shutil

import pytest

from support import llama_cpp, needs, published

CARD = """---
license: apache-2.0
language: [en, de]
tags: [chat]
base_model: acme/Tiny-1M
---
"""


def test_gguf_files_say_where_they_come_from(quench, synthetic_model, calibration, tmp_path):
    snapshot = tmp_path / "hub" / "models--acme--Tiny-1M-Chat" / "snapshots" / "0123"
    shutil.copytree(synthetic_model("llama"), snapshot)
    (snapshot / "README.md").write_text(CARD)
    theirs = needs.module("gguf").Metadata.apply_metadata_heuristic(
        needs.module("gguf").Metadata(),
        needs.module("gguf").Metadata.load_model_card(snapshot),
        {"_name_or_path": "acme/Tiny-1M-Chat"},
    )
    for form in ("gguf", "dat"):
        imatrix, repo = tmp_path / f"tiny.{form}", tmp_path / form
        quench("imatrix", snapshot, "-o", imatrix, "--output-format", form, *calibration(3, 16)[2:])
        options = ("--scheme", "Q4_0", "--imatrix", imatrix, "--no-eval")
        quench("ladder", snapshot, "-o", repo, *options)
        file = llama_cpp.File(repo / "Tiny-1M-Chat-Q4_0.gguf")
        for key in ("basename", "size_label", "finetune", "license", "languages", "tags"):
            assert file.key(f"general.{key}") == getattr(theirs, key)
        assert file.key("general.base_model.0.repo_url") == theirs.base_models[0]["repo_url"]
        assert file.key("general.source.repo_url").endswith("/acme/Tiny-1M-Chat")
        keys = ("file", "dataset", "chunks_count", "entries_count")
        found = [file.key(f"quantize.imatrix.{key}") for key in keys]
        assert found == [imatrix.name, "calibration-3x16-0.jsonl", 3, 14]
        assert bytes(tmp_path) not in (repo / "Tiny-1M-Chat-Q4_0.gguf").read_bytes()

    data = needs.module("huggingface_hub").ModelCard.load(repo / "README.md").data
    assert (data.base_model, data.base_model_relation) == ("acme/Tiny-1M-Chat", "quantized")
    assert (data.license, data.language, data.tags) == (
        "apache-2.0",
        ["en", "de"],
        ["gguf", "quench"],
    )


@pytest.mark.long
def test_rungs_share_one_mmproj(quench, tmp_path):
    model = published.build(tmp_path / "gemma3", "gemma3")
    rungs = ("--scheme", "Q4_0,Q8_0", "--method", "rtn", "--no-eval", "--name", "Eye")
    upload = quench.json("ladder", model, "-o", tmp_path / "repo", *rungs)["upload"]
    files = sorted(path.name for path in (tmp_path / "repo").glob("*.gguf"))
    assert files == ["Eye-Q4_0.gguf", "Eye-Q8_0.gguf", "mmproj-Eye.gguf"]
    assert "--include" not in shlex.split(upload)
    for name in files[:2]:
        quench("verify", tmp_path / "repo" / name)
        assert f"-m {name} --mmproj {files[2]}" in (tmp_path / "repo" / "README.md").read_text()
