"""The workbench asks for a server where some loader would misread the output."""


def test_it_asks_and_then_runs(quench, terminal, moe, tmp_path):
    terminal.start(moe, "--method", "rtn", "--ignore", "*.shared_experts.*", "-o", "out")
    terminal.expect("cannot run")
    terminal.press("r")
    terminal.expect("Which server will load it", "vllm", "ktransformers", absent=[r"\d +sglang"])
    terminal.press("n")
    terminal.expect(absent=["Which server"])
    assert not list(tmp_path.glob("out*"))

    terminal.press("r")
    terminal.expect("Which server will load it")
    terminal.press("1")
    terminal.expect("done")
    assert "--serve vllm" in quench("recipe", 1, "--arguments").stdout
