"""SGLang's own config parsing, model classes and `load_weights`, on CPU tensors."""

# ruff: noqa: E402

import contextlib
import sys
import tempfile
from unittest.mock import MagicMock, patch

import torch
import worker

worker.stand_in_for("""
    IPython aiohttp blake3 cuda cutlass cv2 decord deep_ep deep_gemm fastapi flashinfer interegular
    meteorjson msgpack numba openai_harmony outlines pybase64 pynvml scipy sentencepiece
    sgl_kernel soundfile tilelang timm torch_memory_saver torchaudio torchcodec torchvision triton
    tvm_ffi uvicorn vllm xgrammar sglang.srt.entrypoints.openai sglang.srt.function_call
""")

import sglang.kernels.jit.utils as jit
import triton

jit.lazy_register_class = jit.common.lazy_register_class = lambda *_, **__: lambda each: each
triton.runtime.driver.active.get_current_target().backend = "cpu"
torch.cuda.Stream = torch.cuda.Event = MagicMock()
torch.cuda.get_device_properties = lambda *_: MagicMock(multi_processor_count=108, major=8, minor=0)

from sglang.srt import runtime_context
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.distributed import parallel_state
from sglang.srt.model_loader import loader
from sglang.srt.server_args import ServerArgs

ranks = runtime_context.SpawnRanks(**dict.fromkeys(runtime_context.SpawnRanks.__struct_fields__, 0))
runtime_context.publish(ServerArgs(model_path="dummy", device="cpu"), role="scheduler", ranks=ranks)
parallel_state.init_distributed_environment(1, 0, f"file://{tempfile.mktemp()}", 0, "gloo")
parallel_state.initialize_model_parallel("gloo")


@contextlib.contextmanager
def on_nvidia(package, capability):
    """Each module of SGLang has its own note of the platform."""
    notes = {"_is_cuda": True, "_is_cpu": False, "get_device_capability": lambda *_: capability}
    notes["_device_sm"] = 10 * capability[0] + capability[1]
    with contextlib.ExitStack() as stack:
        stack.enter_context(patch("torch.cuda.get_device_capability", lambda *_: capability))
        for name, module in list(sys.modules.items()):
            if name.startswith(package):
                known = {key: notes[key] for key in notes.keys() & vars(module).keys()}
                stack.enter_context(patch.dict(vars(module), known))
        yield


# Groups that are runs of columns, MXFP4 experts' biases of zeros, and a norm that MiniMax's tower
# never applies.
UNREAD = r"g_idx|\.w\d+_weight_bias$|^vision_tower\.vision_model\.post_layernorm"


def check_absorbed_keys(model):
    """Latent attention's first forward pass would raise this."""
    for each in model.modules():
        if getattr(each, "w_kc", None) is not None:
            wanted = (each.num_local_heads, each.qk_nope_head_dim, each.kv_lora_rank)
            assert each.w_kc.shape == wanted, f"w_kc is {each.w_kc.shape}"


def decode_awq_without_a_kernel():
    """DeepSeek's loader decodes kv_b_proj."""
    from sglang.kernels.ops.quantization.awq_triton import awq_dequantize_decomposition

    where = "sglang.srt.models.deepseek_common.deepseek_weight_loader.awq_dequantize_func"
    return patch(where, lambda: awq_dequantize_decomposition)


def as_in_the_fork():
    """SGLang's GLM asks an unfused shared expert for its `weight`. ktransformers' fork does not."""
    from sglang.srt.models.glm4_moe import Glm4MoeMLP

    build = Glm4MoeMLP.__init__

    def build_with_weight(mlp, *arguments, **keywords):
        build(mlp, *arguments, **keywords)
        if not hasattr(mlp.gate_up_proj, "weight"):
            mlp.gate_up_proj.weight = torch.empty(0)

    return patch.object(Glm4MoeMLP, "__init__", build_with_weight)


def load(folder, capability, flags=(), fork=False):
    capability = tuple(capability)
    with on_nvidia(("sglang.srt.layers.quantization", "sglang.srt.model_loader"), capability):
        text_only, load_config = worker.lacks_its_tower(folder), LoadConfig()
        model_config = ModelConfig(folder, context_length=128, language_model_only=text_only)
        loader.get_model_architecture(model_config)
        unfused = "--disable-shared-experts-fusion" in flags
        with (
            on_nvidia("sglang.srt.models", capability),
            runtime_context.get_exec().moe.override(disable_shared_experts_fusion=unfused),
        ):
            shared_experts = loader.resolve_model_shared_experts(model_config, load_config)
        quant_config = loader.model_build_quant_config(model_config, load_config)
        with (
            runtime_context.get_model().override(shared_experts=shared_experts),
            runtime_context.get_device().override(device="cuda"),
            decode_awq_without_a_kernel(),
            patch("sglang.srt.layers.rotary_embedding.rope_variant.get_device", lambda: "cpu"),
            patch("sglang.srt.models.transformers.get_device", lambda: "cpu"),
            patch("sglang.srt.models.deepseek_v4.DeepseekV4ForCausalLM._prewarm_mhc_kernels"),
            runtime_context.get_serving().override(tokenizer_path=folder),
            as_in_the_fork() if fork else contextlib.nullcontext(),
            loader.set_default_torch_dtype(model_config.dtype),
        ):
            model = loader._initialize_model(model_config, load_config, quant_config)
            faults = worker.load_and_inspect(model, folder, model_config.hf_text_config, UNREAD)
    check_absorbed_keys(model)
    return faults


worker.serve(load)
