"""What vLLM and SGLang each need: how to run their MoE op, and where their tables are. All their names are here.

An entry is what a server runs for one number of tokens: a config for each of its tables.
"""

import functools
import os
import shutil
from pathlib import Path

import torch
import triton


class Server:
    def __init__(self, layer):
        self.layer = layer
        self.dtype = "fp8_w8a8" if layer.is_fp8 else None  # as in a table's name
        self.block_shape = layer.block_shape and list(layer.block_shape)
        shapes = (layer.experts, 2 * layer.n, layer.hidden), (layer.experts, layer.hidden, layer.n)
        self.lookup = *shapes, layer.top_k, self.dtype  # what both look a config up by, before the number of tokens

    @property
    def folder(self):
        return Path(os.environ[self.variable])


class Vllm(Server):
    variable = "VLLM_TUNED_CONFIG_FOLDER"
    command = "vllm serve {model} --moe-backend triton"  # its default backend reads no table on most GPUs
    further_parameters = ()

    def keep_shipped_tables(self):
        """It falls back on them by itself."""

    def paths(self):
        from vllm.model_executor.layers.fused_moe import get_config_file_name

        return [self.folder / get_config_file_name(self.layer.experts, self.layer.n, self.dtype, self.block_shape)]

    def sizes_today(self):
        from vllm.model_executor.layers.fused_moe.fused_moe import get_moe_configs

        return list(get_moe_configs(self.layer.experts, self.layer.n, self.dtype, *self.block_shape or (0, 0)) or ())

    def entry_today(self, tokens):
        from vllm.model_executor.layers.fused_moe.fused_moe import try_get_optimal_moe_config

        return [try_get_optimal_moe_config(*self.lookup, tokens, block_shape=self.block_shape)]

    def entry_of(self, config):
        return [config]

    def run(self, entry, x, w1, w2, gates, ids, w1_scale=None, w2_scale=None):
        from vllm.model_executor.layers.fused_moe import fused_experts, override_config
        from vllm.model_executor.layers.fused_moe.config import fp8_w8a8_moe_quant_config

        quantization = None
        if self.layer.is_fp8:
            by_row = dict.fromkeys(("per_act_token_quant", "per_out_ch_quant"), self.layer.per_channel)
            quantization = fp8_w8a8_moe_quant_config(w1_scale, w2_scale, block_shape=self.block_shape, **by_row)
        with override_config(dict(entry[0])):
            return fused_experts(x, w1, w2, gates, ids, quant_config=quantization)


class Sglang(Server):
    """It has a second table for the down projection, which can read its operands through Hopper's TMA."""

    variable = "SGLANG_MOE_CONFIG_DIR"
    command = "python -m sglang.launch_server --model-path {model} --moe-runner-backend triton"

    @property
    def further_parameters(self):
        has_tma = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (9, 0)
        return {"USE_TMA": [False, True]} if has_tma and (self.block_shape or not self.layer.is_fp8) else {}

    def keep_shipped_tables(self):
        """The variable hides them all, so the folder gets a copy of each that it lacks."""
        from sglang.srt.layers.moe.moe_runner import triton_utils

        shipped = Path(triton_utils.__file__).parent
        for table in shipped.glob("configs/triton_*/*.json"):
            if not (copy := self.folder / table.relative_to(shipped)).exists():
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(table, copy)

    def paths(self):
        from sglang.srt.layers.moe.moe_runner.triton_utils import get_config_file_name

        layer, folder = self.layer, self.folder / f"configs/triton_{triton.__version__.replace('.', '_')}"
        naming = layer.experts, layer.n, self.dtype, self.block_shape, layer.per_channel
        return [folder / get_config_file_name(*naming, down_moe=is_down) for is_down in (False, True)]

    def sizes_today(self):
        from sglang.srt.layers.moe.moe_runner.triton_utils.fused_moe_triton_config import get_moe_configs

        _start_sglang()
        naming = self.layer.experts, self.layer.n, self.dtype, *(self.block_shape or (0, 0)), self.layer.per_channel
        return [size for is_down in (False, True) for size in get_moe_configs(*naming, down_moe=is_down) or ()]

    def entry_today(self, tokens):
        from sglang.srt.layers.moe.moe_runner.triton_utils import try_get_optimal_moe_config

        _start_sglang()
        settings = {"block_shape": self.block_shape, "per_channel_quant": self.layer.per_channel}
        up, (down, _) = try_get_optimal_moe_config(*self.lookup, tokens, return_down_config=True, **settings)
        return [up, down or up]

    def entry_of(self, config):
        return [{name: value for name, value in config.items() if name != "USE_TMA"}, config]

    def run(self, entry, x, w1, w2, gates, ids, w1_scale=None, w2_scale=None):
        from sglang.srt.layers.moe.moe_runner import MoeRunnerConfig
        from sglang.srt.layers.moe.moe_runner.triton_utils import fused_experts, override_config

        _start_sglang()
        settings = MoeRunnerConfig(num_experts=len(w1), num_local_experts=len(w1), inplace=True)
        fp8 = {"use_fp8_w8a8": self.layer.is_fp8, "per_channel_quant": self.layer.per_channel}
        fp8 |= {"w1_scale": w1_scale, "w2_scale": w2_scale, "block_shape": self.block_shape}
        with override_config(*map(dict, entry)):  # in place, it needs no process group
            return fused_experts(x.clone(), w1, w2, (gates, ids, None), settings, **fp8)


@functools.cache
def _start_sglang():
    from sglang.srt.runtime_context import get_context

    get_context().override_server_args().install()


SERVERS = {"vllm": Vllm, "sglang": Sglang}
