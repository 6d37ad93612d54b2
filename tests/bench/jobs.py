"""quench beside other quantizers, on the same model and tokens: time, memory and KL divergence.

Each is timed as a whole process. transformers scores every output, decoded to fp32, on WikiText-2
and on chats; for job B, llama-perplexity does. The exit code is 1 if quench misses a target.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

import checkpoint_job
import gguf_job
import reference_texts
from checkpoint_job import Job, Peer
from figures import Target

import support
from support import SHARED, gptq_peer, hqq_peer, mlx_peer, peer

HAS_BF16 = "avx512_bf16" in Path("/proc/cpuinfo").read_text()
PEERS = {
    "llm-compressor": Peer("llm_compressor", peer.write_unpacked),
    "GPTQModel": Peer("gptq_model", gptq_peer.write_decoded, environment="gptqmodel"),
    "GPTQModel-tuned": Peer("gptq_model", gptq_peer.write_decoded, ("tuned",), "gptqmodel"),
    "auto-round": Peer("auto_round_package", lambda output, _: output, ("200",)),
    "hqq": Peer("hqq_package", hqq_peer.write_decoded),
    "mlx-lm": Peer("mlx_lm_package", mlx_peer.write_decoded, environment="mlx"),
}
COMPRESSOR, PLAIN = ("llm-compressor",), ("llm-compressor", "GPTQModel")
JOBS = {
    "A": Job(
        support.SMOLLM,
        samples=64,
        group_size=64,
        methods=("gptq", "best"),
        peers=PLAIN,
        options=("--max-ram", "150M") if HAS_BF16 else (),  # in bf16 the peer takes less too
        targets=(
            Target("quench gptq", "seconds", 5 if HAS_BF16 else 3.5, PLAIN),
            Target("quench gptq", "peak_bytes", 10, COMPRESSOR),
            Target("quench gptq", "kl_wiki", 1, COMPRESSOR),
            Target("quench best", "seconds", 1.5, PLAIN),
            Target("quench best", "kl_wiki", 3.5, COMPRESSOR),
            Target("quench best", "kl_wiki", 1, ("GPTQModel-tuned",)),
            Target("quench best", "kl_wiki", 1, ("auto-round",)),
            Target("quench best", "kl_chat", 1, ("auto-round",)),
        ),
    ),
    "C": Job(
        support.GRANITE,
        samples=32,
        group_size=128,
        methods=("gptq", "best"),
        peers=COMPRESSOR,
        options=("--max-ram", "256M", "--serve", "vllm"),
        targets=(
            Target("quench gptq", "seconds", 6, COMPRESSOR),
            Target("quench gptq", "peak_bytes", 20, COMPRESSOR),
            Target("quench gptq", "kl_wiki", 1, COMPRESSOR),
            Target("quench best", "kl_wiki", 2, COMPRESSOR),
            Target("quench best", "kl_chat", 1.3, COMPRESSOR),
        ),
    ),
    "D": Job(
        support.SMOLLM,
        samples=1,  # neither side reads it
        group_size=64,
        methods=("hqq",),
        peers=("hqq",),
        options=("--format", "hqq"),
        decode=hqq_peer.write_decoded,
        targets=(
            Target("quench hqq", "seconds", 20, ("hqq",)),
            Target("quench hqq", "kl_wiki", 1, ("hqq",)),
        ),
    ),
    "M": Job(
        support.SMOLLM,
        samples=64,
        group_size=64,
        methods=("best",),
        peers=("mlx-lm",),
        options=("--format", "mlx"),
        decode=mlx_peer.write_decoded,
        targets=(
            Target("quench best", "kl_wiki", 2, ("mlx-lm",)),
            Target("quench best", "kl_chat", 2, ("mlx-lm",)),
        ),
    ),
    # Real shapes with random weights, so without KL. The vocabulary is not part of the job.
    "E": Job(
        "Llama-3.1-8B",
        samples=64,
        group_size=128,
        methods=("gptq",),
        peers=COMPRESSOR,
        shape={"num_hidden_layers": 2, "vocab_size": 16384},
        targets=(Target("quench gptq", "seconds", 1, COMPRESSOR),),
        floor_factor=1.35,
    ),
    "F": Job(
        "Qwen3-30B-A3B",
        samples=32,
        group_size=128,
        methods=("gptq",),
        peers=COMPRESSOR,
        shape={"num_hidden_layers": 1, "vocab_size": 16384},
        targets=(Target("quench gptq", "seconds", 1, COMPRESSOR),),
    ),
    **{
        preset: Job(
            support.SMOLLM,
            samples=32,
            group_size=16,
            methods=("best",),
            peers=COMPRESSOR,
            preset=preset,
            targets=tuple(
                Target("quench best", figure, 1.5, COMPRESSOR) for figure in ("kl_wiki", "kl_chat")
            ),
        )
        for preset in ("NVFP4A16", "NVFP4")
    },
}


def names(text):
    return [] if text == "none" else text.split(",")


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other options go to `quench run`.", allow_abbrev=False
    )
    parser.add_argument("jobs", nargs="+", choices=sorted([*JOBS, "B"]))
    parser.add_argument("--methods", type=names, help="quench's, such as rtn,gptq; or none")
    parser.add_argument("--peers", type=names, help=f"some of {','.join(PEERS)}; or none")
    parser.add_argument(
        "--keep-peer", type=Path, metavar="DIR", help="keep their results here, or reuse them"
    )
    parser.add_argument("--model", help="a folder or hub id in place of the job's")
    parser.add_argument("--bits", type=int, default=4, help="targets are for 4 only")
    parser.add_argument("--samples", type=int, help="calibration windows in place of the job's")
    parser.add_argument("--windows", type=int, default=16, help="of WikiText-2 to score, or 0")
    parser.add_argument("--chat-windows", type=int, default=8, help="of the chats to score, or 0")
    gguf_job.add_options(parser)
    arguments, extra_options = parser.parse_known_args()
    if unknown := set(arguments.peers or ()) - set(PEERS):
        parser.error(f"no such peer: {', '.join(unknown)}")
    return arguments, extra_options


def main():
    arguments, extra_options = parse_arguments()
    if not (SHARED / "data").is_dir():
        sys.exit(f"the benchmark's texts are not in {SHARED / 'data'}; see share/doc/testing.md")
    for variable in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(variable, None)
    domains = {
        "kl_wiki": ((SHARED / "data" / "wiki.test.raw").read_text(), arguments.windows),
        "kl_chat": (reference_texts.mixed_chats(), arguments.chat_windows),
    }
    met = True
    for name in arguments.jobs:
        with tempfile.TemporaryDirectory(dir=support.BUILD) as folder:
            rest = arguments, extra_options, domains, Path(folder)
            if name == "B":
                met &= gguf_job.run_job(*rest)
            else:
                met &= checkpoint_job.run_job(name, JOBS[name], PEERS, *rest)
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
