"""vLLM's own config parsing, model classes, choice of kernels and `load_weights`, on the CPU."""

# ruff: noqa: E402

import tempfile
from unittest.mock import MagicMock

import torch
import worker

worker.stand_in_for("""
    aiohttp cbor2 cloudpickle cuda.bindings cutlass llguidance mistral_common prometheus_client
    pybase64 quack torchvision uvloop xgrammar humming.ops
    transformers.models.gemma3.image_processing_gemma3 transformers.models.gemma3.processing_gemma3
    vllm._C_stable_libtorch vllm._moe_C_stable_libtorch vllm.renderers vllm.tokenizers.mistral
    vllm.vllm_flash_attn
""")

import vllm.platforms
from vllm.platforms.interface import DeviceCapability, Platform, PlatformEnum

BACKENDS = "vllm.v1.attention.backends"


class Card(Platform):
    """An NVIDIA card whose tensors are the CPU's."""

    _enum = PlatformEnum.CUDA
    device_name = device_type = "cpu"
    dispatch_key, dist_backend, simple_compile_backend = "CPU", "gloo", "eager"
    capability = (8, 0)

    get_device_capability = staticmethod(lambda device_id=0: DeviceCapability(*Card.capability))
    get_device_name = staticmethod(lambda device_id=0: "NVIDIA")
    get_device_total_memory = staticmethod(lambda device_id=0: 80 << 30)
    num_compute_units = staticmethod(lambda device_id=0: 108)
    device_count = staticmethod(lambda: 1)
    supports_fp8 = staticmethod(lambda *_: Card.capability >= (8, 9))
    is_pin_memory_available = staticmethod(lambda: False)
    import_kernels = staticmethod(lambda: None)

    @staticmethod
    def check_and_update_config(config):
        config.parallel_config.worker_cls = "none"

    @staticmethod
    def get_attn_backend_cls(_backend, attn_selector_config, **_):
        if attn_selector_config.use_sparse:
            return f"{BACKENDS}.mla.flashmla_sparse.FlashMLASparseBackend"
        if attn_selector_config.use_mla:
            return f"{BACKENDS}.mla.triton_mla.TritonMLABackend"
        return f"{BACKENDS}.triton_attn.TritonAttentionBackend"


vllm.platforms._current_platform = Card()
torch.ops._C = torch.ops._moe_C = MagicMock()
torch.library.register_fake = lambda *_, **__: lambda function: function
torch.cuda.Stream = torch.cuda.Event = torch.Event = MagicMock()
torch.cuda.get_device_properties = lambda *_: MagicMock(multi_processor_count=108)
torch.cuda.current_device = lambda: "cpu"

import vllm._custom_ops
import vllm.utils.deep_gemm

vllm.utils.deep_gemm.has_deep_gemm = vllm.utils.import_utils.has_deep_gemm = lambda: True

for kernel in ("scaled_mm_supports_fp8", "scaled_mm_supports_block_fp8", "group_gemm_supported"):
    setattr(vllm._custom_ops, f"cutlass_{kernel}", Card.supports_fp8)
vllm._custom_ops.cutlass_scaled_mm_supports_fp4 = lambda *_: False

from vllm import config as configs
from vllm.distributed import parallel_state
from vllm.model_executor.layers.attention import mla_attention
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models import registry
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backends.mla import prefill

registry._run_in_subprocess = lambda function: function()
mla_attention.get_mla_prefill_backend = prefill.get_mla_prefill_backend = MagicMock()
torch.accelerator.current_device_index = lambda: "cpu"

from vllm.models.deepseek_v41.nvidia.specialized_decode.ampere import mhc
from vllm.v1.worker import workspace

mhc.prepare = MagicMock()  # it compiles kernels
torch.accelerator.empty_cache = lambda: None
configs.model.processor_has_attr = lambda *_, **__: True  # image processors need torchvision
workspace.init_workspace_manager(torch.device("meta"))


# Parameters that a checkpoint need not fill: experts' biases, and the scales of inputs and caches.
UNREAD = r"\.(w\d+_bias|[qkv]_scale|[qkv]_zero_point|prob_scale|w\d+_input_global_scale)$"


def load(folder, capability):
    Card.capability = tuple(capability)
    model_config = configs.ModelConfig(
        model=folder,
        skip_tokenizer_init=True,
        enforce_eager=True,
        max_model_len=128,
        language_model_only=worker.lacks_its_tower(folder),
    )
    config = configs.VllmConfig(
        model_config=model_config,
        device_config=configs.DeviceConfig("cpu"),
        compilation_config=configs.CompilationConfig(mode=0, custom_ops=["none"]),
    )
    if config.engram_config:
        config.engram_config.cpu_offload = False  # which needs a card's view of RAM
    with configs.set_current_vllm_config(config), set_default_torch_dtype(model_config.dtype):
        if not parallel_state.model_parallel_is_initialized():
            address = f"file://{tempfile.mktemp()}"
            parallel_state.init_distributed_environment(1, 0, address, 0, "gloo")
            parallel_state.initialize_model_parallel(1, 1)
            parallel_state._EP = parallel_state._TP
            parallel_state._TP.device = torch.device("cpu")
        model = initialize_model(vllm_config=config, model_config=model_config)
        return worker.load_and_inspect(model, folder, model_config.hf_text_config, UNREAD)


worker.serve(load)
