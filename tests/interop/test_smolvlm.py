"""A real model for images, quantized from text alone, still tells what it sees."""

import json

import pytest

from support import llama_cpp, needs

pytestmark = pytest.mark.long
CALIBRATION = ["--samples", 32, "--seq-len", 512]
HELD_OUT = ["--samples", 4, "--seq-len", 512]
QUESTION = "Describe this picture."


@pytest.fixture
def model(smolvlm_snapshot, tmp_path):
    """As published, but a picture is one tile and not seventeen."""
    folder = tmp_path / "smolvlm"
    folder.mkdir()
    for path in smolvlm_snapshot.glob("*.*"):
        (folder / path.name).symlink_to(path)
    path = folder / "preprocessor_config.json"
    settings = {**json.loads(path.read_text()), "size": {"longest_edge": 512}}
    path.unlink()
    path.write_text(json.dumps(settings))
    return folder


@pytest.fixture
def picture(tmp_path):
    image = needs.module("PIL.Image").new("RGB", (512, 512), "white")
    needs.module("PIL.ImageDraw").Draw(image).ellipse((96, 96, 416, 416), "red")
    image.save(tmp_path / "picture.png")
    return tmp_path / "picture.png"


def assert_best_halves_the_divergence(quench, model, output, *options):
    found = {}
    for method, path in (("rtn", output.with_stem("rtn")), ("best", output)):
        calibration = CALIBRATION if method == "best" else []
        quench.convert(model, path, "--method", method, *calibration, *options)
        found[method] = quench.json("eval", path, "--reference", model, *HELD_OUT)["kl_mean"]
    print("KL divergence:", found)
    assert found["best"] <= found["rtn"] / 2


def assert_tells_of_a_red_circle(answer):
    print(answer)
    assert "red" in answer.lower().split() and "circ" in answer.lower()


def test_in_transformers(quench, model, picture, tmp_path):
    torch, transformers = needs.module("torch"), needs.module("transformers")
    assert_best_halves_the_divergence(quench, model, output := tmp_path / "best")
    processor = transformers.AutoProcessor.from_pretrained(output)
    loaded = transformers.AutoModelForImageTextToText.from_pretrained(output, dtype=torch.float32)
    content = [{"type": "image"}, {"type": "text", "text": QUESTION}]
    prompt = processor.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True
    )
    image = needs.module("PIL.Image").open(picture)
    inputs = processor(text=prompt, images=[image], return_tensors="pt")
    ids = loaded.generate(**inputs, max_new_tokens=24, do_sample=False)
    assert_tells_of_a_red_circle(processor.decode(ids[0, inputs.input_ids.shape[1] :]))


def test_in_llama_cpp(quench, model, picture, tmp_path):
    output = tmp_path / "best.gguf"
    assert_best_halves_the_divergence(quench, model, output, "--format", "gguf", "--scheme", "Q4_0")
    files = ["-m", output, "--mmproj", tmp_path / "mmproj-best.gguf", "--image", picture]
    options = ["-p", QUESTION, "-n", 24, "--temp", 0, "-t", 1, "--no-warmup", "-fit", "off"]
    assert_tells_of_a_red_circle(llama_cpp.call("llama-mtmd-cli", *files, *options).stdout)
