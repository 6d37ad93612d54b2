"""usage: PYTHONPATH=LLAMA_CPP_TREE:LLAMA_CPP_TREE/gguf-py converter.py

Runs convert_hf_to_gguf.py for each line of input, [arguments, pre-tokenizer, log], and prints its
exit status. Each run is a fork, so PyTorch and transformers are imported only once.
"""

import json
import os
import sys
import traceback

import convert_hf_to_gguf
from conversion.base import TextModel
from conversion.deepseek import DeepseekV32Model
from transformers import AutoTokenizer  # noqa: F401


def run(arguments, pre, log):
    by_hash = TextModel.get_vocab_base_pre

    def by_hash_or_given(self, tokenizer):
        try:
            return by_hash(self, tokenizer)
        except NotImplementedError:
            return pre

    TextModel.get_vocab_base_pre = by_hash_or_given
    # It insists on add_bos_token, which transformers 5 no longer reads.
    DeepseekV32Model.set_vocab = TextModel._set_vocab_gpt2
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    for stream in (1, 2):
        os.dup2(descriptor, stream)
    sys.argv[1:] = arguments
    try:
        convert_hf_to_gguf.main()
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


for line in sys.stdin:
    if os.fork() == 0:
        os._exit(run(*json.loads(line)))
    print(os.wait()[1], flush=True)
